"""What is deleted or has expired is gone from a real server, and stays so after a restart."""

import os
import socket
import ssl
import time

import psutil
import pytest

from support.certificates import tls_folder
from support.http_calls import cached, chat, fresh, ok, span, text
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


def test_deletion_and_expiry_through_a_restart_with_tls_on_the_link(tmp_path):
    state, tls, model = tmp_path / "state", tls_folder(tmp_path / "tls"), tiny_model("llama")
    # So small that pages soon sink to the disk.
    options = {"state_dir": state, "device_cache": "1MiB", "host_cache": "512KiB"}
    ordinary, private = fresh(300), fresh(300)

    with Server(model, link_tls=tls, **options) as server:
        [replica] = server.replicas().values()
        sockets = psutil.Process(replica["pid"]).net_connections()
        ports = [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
        assert sum(speaks_tls(port, tls) for port in ports) == 1

        chat(server, private, store=False, cache_salt="private")
        chat(server, ordinary)
        early, late = ([Stored(server, kind) for kind in KINDS] for _ in range(2))
        kept = Stored(server, "span")
        chat(server, fresh(1980))  # It needs the whole device.
        for each in early:
            each.delete(server)
            assert not files_with(state, each.text), each.kind
    for each in early:
        assert not files_with(state, each.id, "*.arrow"), each.kind
    for each in (*late, kept):  # The text's own KV, and that of what followed it.
        assert len(files_with(state, each.id, "*.arrow")) > (each.kind != "response"), each.kind

    of_kept = files_with(state, kept.id, "*.arrow")
    for path in kv_files(state):
        os.utime(path, (time.time() - (25 if path in of_kept else 23) * HOUR,) * 2)
    with Server(model, **options) as server:
        assert len(files_with(state, kept.id, "*.arrow")) == 1
        assert cached(chat(server, ordinary)) > 250
        assert cached(chat(server, private, store=False, cache_salt="private")) == 0
        for each in late:
            assert files_with(state, each.id, "*.arrow"), each.kind
            each.delete(server)
            assert not files_with(state, each.id, "*.arrow"), each.kind
        assert cached(chat(server, late[-1].text, cache_salt=late[-1].text)) == 0
    assert files_with(state, kept.text)
    assert not [each.kind for each in early + late if files_with(state, each.text)]


def test_kv_ttl_reaches_every_tier_and_spares_what_is_declared(tmp_path):
    options = {"device_cache": "1MiB", "host_cache": "512KiB", "kv_ttl": 3}
    with Server(tiny_model("llama"), state_dir=tmp_path, **options) as server:
        declared = ok(server.http.post("/v1/spans", json={"text": fresh(160), "warm": True}))
        for _ in range(8):
            chat(server, latest := fresh(400))
        chat(server, [span(fresh(160)), text("Why?")])

        def only_the_declared_is_left():
            cluster = server.cluster()
            spans = {id for each in cluster["replicas"] + cluster["tiers"] for id in each["spans"]}
            others = [tier["entries"] - len(tier["spans"]) for tier in cluster["tiers"]]
            return spans == {declared["id"]} and not any(others) and len(kv_files(tmp_path)) == 1

        wait_for(only_the_declared_is_left)
        assert cached(chat(server, latest)) == 0
