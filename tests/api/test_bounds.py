"""What can't be served is refused before it costs much, and a slow reader costs little."""

import gzip
import json
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from affix.cluster.api import limits
from support.http_calls import GREEDY, chat, complete, refusal, user
from support.prompts import builder
from support.server import Server
from support.tiny_models import tiny_model
from support.waiting import wait_for

SENTENCE = "The ferry leaves at noon, 7 days a week. "
FLAG = {"type": "boolean"}
CLOSED = {"type": "object", "additionalProperties": False}
EXHAUSTED = CLOSED | {"properties": {"open": FLAG}, "patternProperties": {"^open$": FLAG}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (EXHAUSTED, "patternProperties"),
        ({"type": "array", "items": {"$ref": "#/$defs/a"}, "$defs": {"a": EXHAUSTED}}, "^open$"),
        (CLOSED | {"required": ["a", "b"], "patternProperties": {"^(a|b)$": FLAG}}, "(a|b)"),
        ({"type": "object", "properties": {f"p{n}": FLAG for n in range(600)}}, "optional"),
    ],
)
def test_a_schema_with_a_dead_end_is_refused_before_generating(server, schema, cause):
    body = {"messages": user("Open?"), "stream": True, "response_format": as_format(schema)}
    assert cause in refusal(server.http.post("/v1/chat/completions", json=body))


@pytest.mark.parametrize(
    "schema",
    [
        EXHAUSTED | {"patternProperties": {"^op": FLAG}},
        EXHAUSTED | {"additionalProperties": True},
        {"type": "object", "properties": {f"p{n}": FLAG for n in range(300)}},
    ],
)
def test_schemas_like_those_are_served(server, schema):
    answer = chat(server, "Open?", response_format=as_format(schema), max_tokens=40)
    assert answer["choices"][0]["message"]["content"].startswith("{")


def test_a_compressed_body_is_refused_by_its_header(server):
    body = json.dumps({"prompt": "Hello", **GREEDY}).encode()

    def post(content, encoding):
        headers = {"Content-Encoding": encoding}
        return server.http.post("/v1/completions", content=content, headers=headers)

    assert "Content-Encoding gzip" in refusal(post(gzip.compress(body), "GZIP"), 415)
    assert post(body, "utf-8").status_code == post(body, "identity").status_code == 200


def test_a_module_longer_than_the_context_is_refused_by_name(server):
    def put(length):
        module = f'<module name="book">{"a" * length}</module>'
        source = f'<schema><module name="shelf">{"b" * 3000}{module}</module></schema>'
        return server.http.put("/v1/schemas/library", content=source)

    assert "module 'book'" in refusal(put(5000))
    assert put(3000).status_code == 200


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_megabytes_of_text_are_refused_or_stored_under_a_memory_cap(tmp_path):
    def refuse(text):
        post, put = large.http.post, large.http.put
        for response in (
            post("/v1/completions", json={"prompt": text}),
            post("/v1/chat/completions", json={"messages": user(text)}),
            post("/v1/spans", json={"text": text}),
            put("/v1/schemas/s", content=f"<schema><module name='m'>{text}</module></schema>"),
        ):
            assert "context" in refusal(response)
        body = {"documents": [{"name": "a", "text": text}], "warm": False}
        assert put("/v1/collections/c", json=body).json()["tokens"] > 32768

    sizes = {"vocab_size": 49152, "max_position_embeddings": 32768}
    folder = shutil.copytree(tiny_model("llama", **sizes), tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(builder("smollm").spec.folder / name, folder / name)
    with Server(folder) as large:
        process = Path(f"/proc/{large.process.pid}")
        refuse(SENTENCE * 8000)
        (process / "clear_refs").write_text("5")
        before = peak_bytes(process)
        refuse(SENTENCE * 60_000)
        assert peak_bytes(process) - before < 100 << 20


def peak_bytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) << 10


def test_a_stream_that_is_never_read_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.2)
    fields = {"max_tokens": 4000, "n": 32, "logprobs": 20, "stream": True, "temperature": 1}
    body = json.dumps({"prompt": "Hello", **GREEDY, **fields}).encode()
    host, port = server.url.removeprefix("http://").split(":")
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body)}\r\n\r\n"
    before = server.loop.stats().counters.generated_tokens
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((host, int(port)))
        connection.sendall(head.encode() + body)
        wait_for(lambda: server.loop.stats().counters.generated_tokens > before)
        wait_for(lambda: not server.unfinished())
        server.wait_until_idle()
    assert server.loop.stats().counters.generated_tokens - before < 4000 * 32
    complete(server, "Hello")
