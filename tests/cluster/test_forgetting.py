"""What is deleted or has expired is gone from a real server, and stays so after a restart."""

import os
import socket
import ssl
import time

import psutil
import pytest

from support.certificates import tls_folder
from support.http_calls import cached, chat, fresh, ok, text
from support.server import Server
from support.tiny_models import tiny_model
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

KINDS = ("span", "document", "collection", "schema", "response")
HOUR = 3600


class Stored:
    """A text that the server keeps, used with anchors and with a long question behind it."""

    def __init__(self, server, kind):
        self.kind, self.text, name = kind, fresh(160), fresh(12)
        http = server.http
        if kind == "response":
            first = self._respond(server)
            self._respond(server, input=fresh(), previous_response_id=first["id"])
            self.id, self.path = first["id"], f"/v1/responses/{first['id']}"
            return
        if kind == "schema":
            self.path = f"/v1/schemas/s{name}"
            source = f'<schema><module name="m">{self.text}</module></schema>'
            [self.id] = ok(http.put(self.path, content=source))["spans"]
        elif kind == "span":
            self.id = ok(http.post("/v1/spans", json={"text": self.text}))["id"]
            self.path = f"/v1/spans/{self.id}"
        else:
            self.path = f"/v1/collections/{name}"
            documents = [{"name": "d", "text": self.text}]
            ok(http.put(self.path, json={"documents": documents, "warm": True}))
            self.id = ok(http.get(f"{self.path}/documents/d"))["id"]
        parts = [{"type": "span", "id": self.id}, text(fresh(200))]
        chat(server, parts, anchor_ratio=0.2, cache_salt=self.text)

    def delete(self, server):
        if self.kind == "document":
            ok(server.http.patch(self.path, json={"remove": ["d"]}))
        else:
            ok(server.http.delete(self.path))

    def _respond(self, server, **fields):
        body = {"input": self.text, "max_output_tokens": 16, "cache_salt": self.text}
        return ok(server.http.post("/v1/responses", json=body | fields))


def files_with(folder, words, pattern="*"):
    def holds(path):
        try:
            return words.encode() in path.read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            return False

    return [*filter(holds, folder.rglob(pattern))]


def kv_files(folder):
    return set(folder.rglob("*.arrow"))


def held(server):
    cluster = server.cluster()
    pages = sum(replica["pages"]["cached"] for replica in cluster["replicas"])
    return pages + sum(tier["entries"] for tier in cluster["tiers"])


def speaks_tls(port, folder):
    context = ssl.create_default_context(cafile=folder / "ca.crt")
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection(("127.0.0.1", port), 5) as plain:
            context.wrap_socket(plain, server_hostname="affix").close()
    except OSError:
        return False
    return True


def test_deletion_and_expiry_through_three_lives_of_a_server(tmp_path):
    state, tls, model = tmp_path / "state", tls_folder(tmp_path / "tls"), tiny_model("llama")
    # So small that the pages behind a span leave the device, and some reach the disk.
    options = {"state_dir": state, "device_cache": "512KiB", "host_cache": "512KiB"}
    recent, old, private = fresh(300), fresh(300), fresh(300)

    with Server(model, link_tls=tls, **options) as server:
        [replica] = server.replicas().values()
        sockets = psutil.Process(replica["pid"]).net_connections()
        ports = [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
        assert sum(speaks_tls(port, tls) for port in ports) == 1

        early = [Stored(server, kind) for kind in KINDS]
        late = [Stored(server, kind) for kind in KINDS]
        kept = Stored(server, "span")
        for each in early:
            each.delete(server)
            assert not files_with(state, each.text), each.kind
        chat(server, private, store=False, cache_salt="private")
        chat(server, old, cache_salt="old")
    for each in early:
        assert not files_with(state, each.id, "*.arrow"), each.kind
    for each in late:  # The text's own KV, and that of what followed it.
        assert len(files_with(state, each.id, "*.arrow")) > (each.kind != "response"), each.kind

    of_late = {path for each in late for path in files_with(state, each.id, "*.arrow")}
    for path in kv_files(state):
        os.utime(path, (time.time() - (23 if path in of_late else 25) * HOUR,) * 2)
    with Server(model, **options) as server:
        assert of_late < kv_files(state)
        for each in late:
            each.delete(server)
            assert not files_with(state, each.id, "*.arrow"), each.kind
        assert kv_files(state) == set(files_with(state, kept.id, "*.arrow"))
        assert len(kv_files(state)) == 1
        assert cached(chat(server, old, cache_salt="old")) == 0
        assert cached(chat(server, late[-1].text, cache_salt=late[-1].text)) == 0
        chat(server, private, store=False, cache_salt="private")
        chat(server, recent, cache_salt="recent")
    assert files_with(state, kept.text)
    assert not [each.kind for each in early + late if files_with(state, each.text)]

    with Server(model, **options) as server:
        assert cached(chat(server, private, store=False, cache_salt="private")) == 0
        assert cached(chat(server, recent, cache_salt="recent")) > 250


def test_kv_ttl_reaches_every_tier_and_spares_what_is_declared(tmp_path):
    options = {"device_cache": "512KiB", "host_cache": "512KiB", "kv_ttl": 3}
    with Server(tiny_model("llama"), state_dir=tmp_path, **options) as server:
        span = ok(server.http.post("/v1/spans", json={"text": fresh(160), "warm": True}))
        declared = held(server)
        chat(server, [text(fresh(160)) | {"span": True}, text("Why?")])
        for _ in range(8):
            chat(server, fresh(400))
        wait_for(lambda: held(server) <= declared and len(kv_files(tmp_path)) == 1)
        cluster = server.cluster()
        for holder in cluster["replicas"] + cluster["tiers"]:
            assert set(holder["spans"]) <= {span["id"]}
        assert kv_files(tmp_path) == set(files_with(tmp_path, span["id"], "*.arrow"))
