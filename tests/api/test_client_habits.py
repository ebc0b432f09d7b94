"""What clients send beyond the specifications, and what they need from a stream."""

import asyncio
import json
import threading

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from affix.cluster.api import limits
from support.http_calls import ok, refusal, text, user
from support.local_server import MODEL_NAME, anthropic_client
from support.scripted import scripted_server
from support.tool_templates import tool_model

ASKS = {
    "/v1/chat/completions": {"messages": user("Hi"), "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 2},
}
FIND = {"type": "function", "name": "find", "parameters": {"type": "object"}, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "text"}}
TOOLS = [
    FIND,
    PATCH,
    {"type": "namespace", "name": "mcp__tickets", "description": "Tickets.", "tools": [FIND]},
]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with scripted_server(tool_model(tmp_path_factory.mktemp("agent"))) as server:
        yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events_of(response):
    parse = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    return [parse(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def test_namespaced_and_custom_tools_are_called_and_taken_back(agent):
    turn = "\n".join([call("mcp__tickets__find", id=7), call("find"), call("patch", input='"a"\n')])
    agent.say(turn, turn, "Done.")
    body = {"input": user("Go"), "tools": TOOLS, "max_output_tokens": 400}
    whole = ok(agent.http.post("/v1/responses", json=body))
    events = events_of(agent.http.post("/v1/responses", json=body | {"stream": True}))

    for response in (Response.model_validate(whole), events[-1].response):
        inner, outer, custom = response.output
        assert (inner.namespace, inner.name) == ("mcp__tickets", "find")
        assert json.loads(inner.arguments) == {"id": 7}
        assert (outer.namespace, outer.name) == (None, "find")
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '"a"\n')
    assert whole["affix"]["skipped_tools"] == [] and "Tickets." in agent.prompt()

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": f"result {n}"}
        for n, item in enumerate(whole["output"])
    ]
    body["input"] += whole["output"] + results[::-1]
    ok(agent.http.post("/v1/responses", json=body))
    places = [agent.prompt().index(each) for each in (turn, "result 0", "result 1", "result 2")]
    assert places == sorted(places)


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_chats_limit_is_capped_to_the_room_that_is_left(agent, field):
    context = agent.engine.info.max_model_len
    body = {"messages": user("a" * (context - 60)), field: 32_000, "ignore_eos": True}
    answer = ok(agent.http.post("/v1/chat/completions", json=body))
    assert answer["usage"]["total_tokens"] == context
    assert answer["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("route", ASKS)
def test_unknown_fields_are_listed_and_near_misses_refused(agent, route):
    added = {"safeguards": {}, "diagnostics": [1], "keep_alive": "5m", "promptCacheKey": "k"}
    answer = ok(agent.http.post(route, json=ASKS[route] | added))
    assert sorted(answer["affix"]["ignored_fields"]) == sorted(added)
    assert "keep_alive" in agent.http.post(route, json=ASKS[route] | added | {"stream": True}).text
    assert "ignored_fields" not in ok(agent.http.post(route, json=ASKS[route]))["affix"]

    misses = {"cacheSalt": "cache_salt", "salt": "cache_salt", "anchor_ration": "anchor_ratio"}
    for miss, meant in (misses | {"cahce": "cache", "lead-in": "lead_in"}).items():
        response = agent.http.post(route, json=ASKS[route] | {miss: "x"})
        assert response.status_code == 400 and meant in response.json()["error"]["message"]


def test_what_a_tool_returns_that_is_not_text_becomes_a_placeholder(agent):
    pixels = "QUJD" * 500
    image = {"type": "image", "source": {"type": "base64", "data": pixels}}
    pdf = image | {"type": "document"}
    blocks = [text("Shot:"), image, pdf, {"type": "tool_reference", "tool_name": "find"}]
    use = {"type": "tool_use", "id": "1", "name": "find"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    past = {"id": "1", "function": {"name": "find"}}
    shot = [text("Shot:"), {"type": "image_url", "image_url": {"url": pixels}}]
    histories = {
        "/v1/chat/completions": [
            {"role": "assistant", "tool_calls": [past]},
            {"role": "tool", "tool_call_id": "1", "content": shot},
        ],
        "/v1/responses": [
            {"type": "function_call", "call_id": "1", "name": "find"},
            {
                "type": "function_call_output",
                "call_id": "1",
                "output": [text("Shot:"), {"type": "input_image", "image_url": pixels}],
            },
        ],
        "/v1/messages": [{"role": "assistant", "content": [use]}, *user([result])],
    }
    for route, history in histories.items():
        field = "input" if route == "/v1/responses" else "messages"
        ok(agent.http.post(route, json=ASKS[route] | {field: user("Look") + history}))
        assert "Shot:" in agent.prompt() and "[image omitted" in agent.prompt()
        assert "QUJD" not in agent.prompt()
    assert "[document omitted" in agent.prompt() and "[tool: find]" in agent.prompt()


@pytest.mark.parametrize("contexts", [1, 20])
def test_a_streamed_response_that_overflows_fails_with_its_code(agent, contexts):
    body = {"input": "a" * contexts * agent.engine.info.max_model_len}
    lines = agent.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    *_, last = events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event["type"] for event in events][::2] == ["response.created", "response.failed"]
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert "context length" in refusal(agent.http.post("/v1/responses", json=body))


def test_input_tokens_counts_what_a_response_would_read(agent):
    body = {"input": "Hi", "instructions": "Be brief.", "tools": TOOLS}
    used = agent.openai.responses.create(model=MODEL_NAME, **body, max_output_tokens=1).usage
    count = agent.openai.responses.input_tokens.count
    assert count(**body).input_tokens == used.input_tokens
    longer = agent.engine.info.max_model_len
    assert count(**body | {"input": "Hi" + "a" * longer}).input_tokens == used.input_tokens + longer


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        ("/v1/chat/completions", ": keep-alive"),
        ("/v1/completions", ": keep-alive"),
        ("/v1/responses", "event: response.in_progress"),
        ("/v1/messages", "event: ping"),
    ],
)
def test_a_stream_is_kept_alive_through_a_long_prefill(agent, monkeypatch, route, sign):
    generate, released = agent.backend.generate, threading.Event()

    async def held(requests):
        await asyncio.to_thread(released.wait, 60)
        async for outputs in generate(requests):
            yield outputs

    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(agent.backend, "generate", held)
    with agent.http.stream("POST", route, json=ASKS[route] | {"stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(3):
            assert sign in lines
        released.set()
        assert any("[DONE]" in line or "message_stop" in line or "usage" in line for line in lines)


def test_clients_read_a_stream_that_opens_with_keep_alives(agent, monkeypatch):
    generate = agent.backend.generate

    async def late(requests):
        await asyncio.sleep(0.1)
        async for outputs in generate(requests):
            yield outputs

    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(agent.backend, "generate", late)
    agent.say(*["Nine."] * 3)
    ask = {"model": MODEL_NAME, "messages": user("Time?"), "max_tokens": 9}
    with agent.openai.chat.completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.content == "Nine."
    with agent.openai.responses.stream(model=MODEL_NAME, input="Time?") as stream:
        assert stream.get_final_response().output_text == "Nine."
    with anthropic_client(agent.url).messages.stream(**ask) as stream:
        assert stream.get_final_text() == "Nine."
