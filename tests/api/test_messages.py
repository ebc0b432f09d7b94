"""The Messages API, through Anthropic's client and checked against its types."""

import anthropic
import pytest

from support.http_calls import fresh, ok, user
from support.local_server import MODEL_NAME, anthropic_client
from support.scripted import scripted_server
from support.tool_templates import tool_model

CALL = '<tool_call>\n{"name": "clock", "arguments": {"zone": "Oslo"}}\n</tool_call>'
TURN = f"<think>\nI need it.\n</think>\n\nLooking.{CALL}"
TOOLS = [{"name": "clock", "input_schema": {"type": "object"}}]
ASK = {"model": MODEL_NAME, "max_tokens": 200}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    model = tool_model(tmp_path_factory.mktemp("agent"), thinks="switch")
    with scripted_server(model, api_key="secret") as server:
        server.messages = anthropic_client(server.url, "secret").messages
        yield server


def create(server, **body):
    return ok(server.http.post("/v1/messages", json={"max_tokens": 1, **body}))


def test_a_tool_loop_whole_and_streamed(agent):
    agent.say(TURN, TURN, "Nine.")
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    raw = create(agent, **ASK, messages=user("Time?"), tools=tools)
    whole = anthropic.types.Message.model_validate(raw)
    with agent.messages.stream(**ASK, messages=user("Time?"), tools=TOOLS) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, call = message.content
        assert (thought.thinking, text.text) == ("I need it.", "Looking.")
        assert (call.name, call.input, message.stop_reason) == (
            "clock",
            {"zone": "Oslo"},
            "tool_use",
        )
        assert message.usage.output_tokens == len(TURN) + 1
    assert raw["affix"]["skipped_tools"] == ["web_search_20250305"]

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "9", "is_error": True}
    messages = [*user("Time?"), {"role": "assistant", "content": streamed.content}, *user([result])]
    last = agent.messages.create(**ASK, messages=messages, tools=TOOLS)
    assert (last.content[0].text, last.stop_reason) == ("Nine.", "end_turn")
    assert f"{TURN}<|im_end|>\n<|im_start|>tool\nError:\n\n9" in agent.prompt()
    counted = agent.messages.count_tokens(model=MODEL_NAME, messages=messages, tools=TOOLS)
    assert counted.input_tokens == last.usage.input_tokens + last.usage.cache_read_input_tokens


def test_marked_documents_and_search_results_are_spans_in_any_order(agent):
    source = {"type": "text", "media_type": "text/plain", "data": fresh(200)}
    found = {
        "type": "search_result",
        "source": "a.md",
        "title": "A",
        "content": [{"type": "text", "text": fresh(100)}],
    }
    blocks = [{"type": "document", "source": source, "title": "Ferry"}, found]
    blocks = [block | {"span": True} for block in blocks]
    question = {"type": "text", "text": "When?"}
    create(agent, messages=user([*blocks, question]))
    assert f"Ferry\n{source['data']}\n\nA\na.md\n" in agent.prompt()
    second = create(agent, messages=user([*blocks[::-1], question]))
    assert [use["source"] for use in second["affix"]["spans"]] == ["device", "device"]
    assert second["usage"]["cache_read_input_tokens"] == 300


def test_cache_control_changes_no_token_and_a_limit_of_zero_warms(agent):
    system, question = fresh(160), fresh(40)
    warming = create(agent, system=system, messages=user(question), max_tokens=0)
    assert (warming["content"], warming["usage"]["output_tokens"]) == ([], 0)
    plain = agent.prompt()
    system_blocks, blocks = (
        [{"type": "text", "text": each, **MARK}] for each in (system, question)
    )
    marked = create(agent, system=system_blocks, messages=user(blocks), **MARK)
    assert agent.prompt() == plain and not marked["affix"]["spans"]
    assert marked["usage"]["input_tokens"] <= 16


def test_stop_sequences_prefill_thinking_and_formats(agent):
    agent.say("One, two. Three")
    stopped = agent.messages.create(**ASK, messages=user("Go"), stop_sequences=["?", ". T"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("One, two", ". T")
    assert stopped.stop_reason == "stop_sequence"
    create(agent, messages=[*user("Go"), {"role": "assistant", "content": "One,"}])
    assert agent.prompt().endswith("assistant\nOne,")
    shape = {"format": {"type": "json_schema", "schema": {"const": "sun"}}}
    fields = {"thinking": {"type": "disabled"}, "output_config": shape, "max_tokens": 64_000}
    assert create(agent, messages=user("Go"), **fields)["content"][0]["text"] == '"sun"'


def test_errors_have_anthropics_shape(agent):
    def failure(kind, client=agent.messages, **fields):
        with pytest.raises(kind) as raised:
            client.create(**ASK | {"messages": user("Hi")} | fields)
        assert raised.value.body["type"] == "error" and raised.value.request_id
        return tuple(raised.value.body["error"].values())

    stranger = anthropic_client(agent.url, "wrong").messages
    assert failure(anthropic.AuthenticationError, stranger)[0] == "authentication_error"
    assert failure(anthropic.NotFoundError, model="other")[0] == "not_found_error"
    assert "prompt is too long" in failure(anthropic.BadRequestError, system="a" * 5000)[1]
    audio = user([{"type": "audio", "source": {}}])
    assert (
        "messages[0].content[0]: only text" in failure(anthropic.BadRequestError, messages=audio)[1]
    )
    assert agent.http.get("/v1/messages/batches").json()["type"] == "error"
    assert 'route="/v1/messages"' in agent.http.get("/metrics").text
