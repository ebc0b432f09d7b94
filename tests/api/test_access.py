"""Keys, tenants, and what a server without keys refuses to browsers."""

import copy
import re

import httpx
import pytest

from affix.cluster.api.auth import Caller, Role, read_keys
from support.http_calls import cached, complete, fresh, ok, refusal, span, text
from support.local_server import local_server
from support.tiny_models import tiny_model

KEYS = """# Who may call.
key-ada: ada
key-ada-2: {tenant: ada}
key-bob: bob
key-ops: {tenant: ops, role: admin}
key-prometheus: {role: scrape}
"""
OPEN = {"/health", "/health/live", "/health/startup"}
APP = "https://app.example"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(KEYS)
    options = {"api_key": "key-root", "keys_file": keys, "allowed_origins": (APP,)}
    with local_server(tiny_model("llama"), **options) as running:
        yield running


@pytest.fixture
def holder(guarded):
    """The server as the holder of a key sees it."""
    clients = []

    def holding(key):
        view = copy.copy(guarded)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        view.http = httpx.Client(base_url=guarded.url, headers=headers, trust_env=False)
        clients.append(view.http)
        return view

    yield holding
    for client in clients:
        client.close()


def operations(server):
    for path, methods in server.app.openapi()["paths"].items():
        yield from ((method, re.sub(r"\{.*\}", "x", path)) for method in methods)
    yield "get", "/openapi.json"


@pytest.mark.parametrize("key", [None, "key-wrong"])
def test_only_health_and_the_console_need_no_key(guarded, holder, key):
    http = holder(key).http
    for method, path in operations(guarded):
        assert http.request(method, path).status_code == (200 if path in OPEN else 401), path
    assert http.get("/").status_code == 200
    assert http.get("/console/..%2Fapi%2Fkeys.py").status_code == 404


def test_a_scrape_key_reads_only_metrics(guarded, holder):
    http = holder("key-prometheus").http
    for method, path in operations(guarded):
        allowed = path in {*OPEN, "/metrics"}
        assert http.request(method, path).status_code == (200 if allowed else 403), path


@pytest.mark.parametrize("path", ["/v1/cluster", "/metrics"])
def test_only_admins_see_the_cluster(holder, path):
    assert "admin" in refusal(holder("key-ada").http.get(path), 403)
    assert holder("key-ops").http.get(path).status_code == 200
    assert holder("key-root").http.get(path).status_code == 200


def test_tenants_have_their_own_schemas_and_spans(holder):
    ada, bob = holder("key-ada").http, holder("key-bob").http
    ok(ada.put("/v1/schemas/notes", content="<schema>Ada's notes</schema>"))
    declared = ok(ada.post("/v1/spans", json={"text": fresh()}))

    for path in ("/v1/schemas/notes", f"/v1/spans/{declared['id']}"):
        for response in (bob.get(path), bob.patch(path, json={"ttl": 1}), bob.delete(path)):
            refusal(response, 404)
        assert ok(bob.get(path.rpartition("/")[0]))["data"] == []
        ok(holder("key-ada-2").http.get(path))
    uses = [
        {"prompt": [{"type": "span", "id": declared["id"]}]},
        {"prompt": '<prompt schema="notes"/>', "prompt_format": "pml"},
    ]
    for body in uses:
        refusal(bob.post("/v1/completions", json=body), 404)


@pytest.mark.parametrize("part", [span, text])
def test_tenants_share_no_kv_whatever_salt_they_send(holder, part):
    prompt = [part(fresh()), text("?")]
    complete(holder("key-ada"), prompt)
    assert cached(complete(holder("key-bob"), prompt)) == 0
    assert cached(complete(holder("key-root"), prompt, cache_salt="ada")) == 0
    assert cached(complete(holder("key-ada-2"), prompt)) == 64


def test_only_listed_origins_pass_a_preflight(holder):
    def preflight(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return holder(None).http.options("/v1/completions", headers=headers).headers

    assert preflight(APP)["access-control-allow-origin"] == APP
    assert "access-control-allow-origin" not in preflight("https://other.example")


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1"])
def test_without_keys_another_origin_changes_nothing(server, origin):
    before = ok(server.http.get("/v1/spans"))
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    response = server.http.post("/v1/spans", content='{"text": "planted"}', headers=headers)
    assert "--allowed-origins" in refusal(response, 403)
    assert ok(server.http.get("/v1/spans")) == before
    ok(server.http.get("/v1/spans", headers={"Origin": server.url}))


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("rebound.example:8000", 403),
        ("localhost.example", 403),
        ("127.0.0.1.example", 403),
        ("LOCALHOST:8000", 200),
        ("[::1]:8000", 200),
        ("192.0.2.7", 200),
    ],
)
def test_without_keys_only_our_host_names_are_answered(server, guarded, host, status):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert server.http.get("/v1/spans", headers=headers).status_code == status
    assert guarded.http.get("/v1/spans", headers=headers).status_code == 200


def test_the_console_may_load_only_its_own_files(server):
    page = server.http.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for path in re.findall(r'(?:src|href)="/?(console/[^"]+)"', page.text) or ["none are named"]:
        assert server.http.get(f"/{path}").status_code == 200


@pytest.mark.parametrize(
    "data",
    [
        b"0123: no\nk-1: {role: Admin}\n",
        '0123: "no"\r\nk-1:\r\n\trole: admin\r\n'.encode("utf-16"),
        b'\xef\xbb\xbf{\n\t"0123": "no",\n\t"k-1": {"role": "admin"}\n}',
    ],
)
def test_a_keys_file_reads_alike_however_it_was_saved(tmp_path, data):
    (tmp_path / "keys").write_bytes(data)
    expected = {"0123": Caller("no", Role.USER), "k-1": Caller("", Role.ADMIN)}
    assert read_keys(tmp_path / "keys") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# none yet\n", "line 1: expected at least one"),
        ("SECRET-1: a\nSECRET-1: b", "line 2: this key is listed twice"),
        ("SECRET-1:", "line 1: a user's key needs a tenant"),
        ("a-1: b\nSECRET-1: {tenant: a, role: root}", "line 2: the role must be"),
        ("SECRET-1: {tenant: a, admin: true}", "only `tenant` and `role`"),
        ('{"SECRET-1": null}', "needs a tenant"),
        ("SECRET-1: a\ncomment: rotated", "line 2: a key can't be a plain word"),
        ("SECRET KEY: a", "without spaces"),
        ('a-1: b\n"SECRET-1: b', "line 2: not valid"),
    ],
)
def test_a_bad_keys_file_is_told_by_line_and_never_quoted(tmp_path, content, cause):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(ValueError, match=cause) as raised:
        read_keys(tmp_path / "keys")
    assert "SECRET" not in str(raised.value)
