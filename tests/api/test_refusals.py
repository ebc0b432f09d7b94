"""The caller's mistakes, the limits, overload and disconnects."""

import asyncio
import json
import select
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest

from affix.cluster.api import limits
from affix.engine.models.checkpoint import inspect_model
from support.http_calls import GREEDY, chat, complete, fresh, generated, refusal, span, text, user
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PAGES = 64


@pytest.fixture(scope="module")
def small():
    model = tiny_model("llama")
    page_bytes = 16 * inspect_model(model).kv_shape("float32").bytes_per_token
    engine = {"device_cache": PAGES * page_bytes}
    with local_server(model, engine=engine, max_queue=100, max_body_bytes=2**16) as running:
        yield running


@pytest.mark.parametrize("length", [4096, 2**22])
def test_too_long_a_prompt_has_the_code_that_clients_go_by(server, length):
    response = server.http.post(COMPLETIONS, json={"prompt": "x" * length})
    assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",}', "line 1 column 16"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_malformed_bodies(server, content, cause):
    assert cause in refusal(server.http.post(COMPLETIONS, content=content))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": 7}, "prompt: Input should be a string, token ids"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"prompt": [259]}, "vocabulary"),
        ({"prompt": ["fine", ""]}, "empty"),
        ({"prompt": [{"type": "span"}]}, "prompt[0]: a span part has `id`"),
        ({"prompt": "x" * 4096}, "maximum context length is 4096"),
        ({"prompt": "x" * 2**22}, "maximum context length is 4096"),
        ({"prompt": [span("x")] * (limits.MAX_SPANS + 1)}, "1025 spans"),
        ({"prompt": ["x"] * 9, "n": 128}, "1024 choices"),
        ({"prompt": [1], "prompt_format": "pml"}, "a prompt is a string"),
        ({"n": limits.MAX_N + 1}, "n: Input should be less"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 5000}, "maximum context length"),
        ({"temperature": -1}, "temperature"),
        ({"anchor_ratio": 1.5}, "anchor_ratio"),
        ({"anchor_selector": "best"}, "'deviation'"),
        ({"anchor_ration": 0.2}, "did you mean 'anchor_ratio'"),
        ({"logit_bias": {"999": 1}}, "vocabulary"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"best_of": 3}, "best_of"),
        ({"length_penalty": 3}, "'length_penalty' is not supported"),
        ({"suffix": "the end"}, "diffusion"),
        ({"block_length": 32}, "diffusion"),
        ({"positions": "schema"}, "PML"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_completions(server, fields, cause):
    body = {"prompt": "Hi", "stream": True, **fields}
    assert cause in refusal(server.http.post(COMPLETIONS, json=body))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]: Input should be an object"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "needs `content`"),
        ({"messages": user([{"type": "image_url", "image_url": {}}])}, "image_url"),
        ({"messages": user([text(5)])}, "messages[0].content[0].text"),
        ({"top_logprobs": 2}, "logprobs: true"),
        ({"reasoning_effort": "plenty"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "ignores"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "ignores"),
        ({"tool_choice": "required"}, "needs `tools`"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_chats(server, fields, cause):
    assert cause in refusal(server.http.post(CHAT, json={"messages": user("Hi"), **fields}))


def test_harmless_options_change_nothing(server):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "best_of": 1, "min_tokens": 0}
    nulls = dict.fromkeys(["stop", "tools", "n", "top_p", "audio", "stream_options", "model"])
    assert generated(chat(server, "Hi", **harmless, **nulls)) == generated(chat(server, "Hi"))


def test_unknown_routes_methods_and_parameters(server):
    assert "/v1/moderations" in refusal(server.http.post("/v1/moderations"), 404)
    unserved = server.http.post("/v1/embeddings", json={"input": "a"})
    assert "--embedding-model" in refusal(unserved, 404)
    assert "GET" in refusal(server.http.get(COMPLETIONS), 405)
    assert "ttl" in refusal(server.http.put("/v1/schemas/s?ttl=soon", content="<schema/>"))
    assert "'warm'" in refusal(server.http.put("/v1/schemas/s?warn=true", content="<schema/>"))


def test_a_large_body_is_refused_unread(small):
    with sent(small, b"", length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = small.http.put("/v1/schemas/big", content=iter([b"x" * 2**12] * 17))
    assert "64 KiB" in refusal(chunked, 413)


def test_unfinished_bodies_are_bounded_together(small):
    almost = b" " * (2**16 - 1)
    with ExitStack() as stack:
        clients = [
            stack.enter_context(sent(small, almost, length=2**16))
            for _ in range(limits.BODIES_HELD + 1)
        ]
        [refused, *_], _, _ = select.select(clients, [], [], 60)
        assert refused.recv(100).startswith(b"HTTP/1.1 429")
    wait_for(lambda: small.http.post(COMPLETIONS, content=almost).status_code == 400)


def test_brackets_are_limited_only_outside_strings(server):
    many = limits.MAX_CONTAINERS
    assert "arrays" in refusal(server.http.post(COMPLETIONS, json={"prompt": [[]] * many}), 413)
    assert generated(complete(server, "Hi", user='\\"[' * 2 * many))


def test_a_request_beyond_the_pool_is_refused(small):
    response = small.http.post(COMPLETIONS, json={"prompt": "x" * 16 * PAGES})
    assert "pages" in refusal(response)


@contextmanager
def sent(server, content, length=None):
    """A connection that has sent a request, and reads nothing unless told to."""
    host, port = server.url.removeprefix("http://").split(":")
    head = (
        f"POST {COMPLETIONS} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {length or len(content)}"
    )
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + content)
        yield connection


@contextmanager
def paused(server):
    """Keeps the engine's thread busy, so that requests stay queued."""
    held, released = threading.Event(), threading.Event()

    def hold(_engine):
        held.set()
        released.wait(60)

    holder = threading.Thread(target=lambda: asyncio.run(server.loop.call(hold)))
    holder.start()
    held.wait(60)
    try:
        yield
    finally:
        released.set()
        holder.join()


def long_request(number):
    prompt = [span(f"document {number % 5} " * 4), text(fresh())]
    # A token for each byte makes the lead-in nearly as large as this pool.
    fields = {"span_encoding": "head", "max_tokens": 800, "stream": number % 2 == 1}
    return json.dumps({"prompt": prompt, **GREEDY, **fields})


def hundred_clients(server, stack):
    for number in range(100):
        stack.enter_context(sent(server, long_request(number).encode()))
    wait_for(lambda: server.unfinished() == 100)


def test_a_full_queue_gets_429_and_leaving_it_frees_it(small):
    with paused(small):
        with ExitStack() as clients:
            hundred_clients(small, clients)
            response = small.http.post(COMPLETIONS, json={"prompt": "Hi", "stream": True})
            assert "full" in refusal(response, 429)
            assert response.headers["retry-after"] == "1"
        wait_for(lambda: small.unfinished() == 0)
    small.wait_until_idle()
    assert len(generated(complete(small, "Hi"))) == 6


def test_disconnects_cancel_and_give_every_page_back(small):
    before = small.loop.stats().counters.generated_tokens
    with ExitStack() as clients:
        hundred_clients(small, clients)
        wait_for(lambda: small.loop.stats().counters.generated_tokens > before)
    wait_for(lambda: small.unfinished() == 0)
    small.wait_until_idle()

    pages = small.replica()["pages"]
    assert pages["free"] + pages["cached"] == pages["total"]
    assert small.loop.stats().counters.generated_tokens - before < 50 * 800
    assert len(generated(complete(small, fresh(16 * (PAGES - 1))))) == 6
