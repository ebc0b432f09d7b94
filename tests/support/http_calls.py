"""Short ways to write requests to a `LocalServer`. Tiny models have one token per byte."""

import json
import uuid

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


def text(words):
    return {"type": "text", "text": words}


def span(words):
    return {"type": "text", "text": words, "span": True}


def user(content):
    return [{"role": "user", "content": content}]


def fresh(length=64):
    """Text that no cache has seen."""
    return (uuid.uuid4().hex * (length // 32 + 1))[:length]


def complete(server, prompt, **fields):
    return ok(server.http.post("/v1/completions", json={"prompt": prompt, **GREEDY, **fields}))


def chat(server, content, **fields):
    body = {"messages": user(content), **GREEDY, **fields}
    return ok(server.http.post("/v1/chat/completions", json=body))


def ok(response):
    """The JSON answer, or a stream's chunks."""
    assert response.status_code == 200, response.text
    if not response.headers["content-type"].startswith("text/event-stream"):
        return response.json()
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def refusal(response, status=400):
    """The error's message, once its status and shape are checked."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    return error["message"]


def generated(answer):
    return answer["choices"][0]["token_ids"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def sources(answer):
    return [used["source"] for used in answer["affix"]["spans"]]
