"""The Responses API, through OpenAI's client and checked against its types."""

import json
from contextlib import closing

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from affix.actors.registry import open_registry
from support.http_calls import ok, refusal
from support.local_server import MODEL_NAME, local_server, openai_client
from support.scripted import scripted_server
from support.tiny_models import tiny_model
from support.tool_templates import tool_model

CALL = '<tool_call>\n{"name": "clock", "arguments": {"zone": "Oslo"}}\n</tool_call>'
TURN = f"<think>\nI need it.\n</think>\n\nLooking.\n{CALL}"
TOOLS = [{"type": "function", "name": "clock", "parameters": {"type": "object"}, "strict": False}]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with scripted_server(tool_model(tmp_path_factory.mktemp("agent"), thinks="switch")) as server:
        yield server


def create(server, **body):
    return server.http.post("/v1/responses", json={"max_output_tokens": 200, **body})


def test_an_answer_has_reasoning_text_and_calls_and_names_skipped_tools(agent):
    agent.say(TURN)
    tools = [*TOOLS, {"type": "web_search"}]
    raw = ok(create(agent, input="Time?", instructions="Be brief.", tools=tools))
    response = Response.model_validate(raw)
    thought, text, call = response.output
    assert (thought.content[0].text, response.output_text) == ("I need it.", "Looking.")
    assert (call.name, json.loads(call.arguments)) == ("clock", {"zone": "Oslo"})
    assert {response.status, text.status, call.status} == {"completed"}
    assert raw["affix"]["skipped_tools"] == ["web_search"]
    assert response.usage.output_tokens == len(TURN) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == TURN.index("\n\n")
    assert "system\nBe brief." in agent.prompt() and "web_search" not in agent.prompt()


def test_a_stream_is_made_of_valid_events_in_order(agent):
    agent.say(TURN, TURN)
    lines = create(agent, input="Time?", tools=TOOLS, stream=True).text.splitlines()
    parse = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [parse(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]
    around = [
        "output_item.added",
        "content_part.added",
        "{}.done",
        "content_part.done",
        "output_item.done",
    ]
    assert [kind for kind in kinds if "delta" not in kind] == [
        "created",
        "in_progress",
        *(kind.format(text) for text in ("reasoning_text", "output_text") for kind in around),
        *("output_item.added", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    with agent.openai.responses.stream(model=MODEL_NAME, input="Time?", tools=TOOLS) as stream:
        text = "".join(
            event.delta for event in stream if event.type == "response.output_text.delta"
        )
        assert text == stream.get_final_response().output_text == "Looking."


def test_a_conversation_goes_on_by_id_by_reference_or_in_full(agent):
    agent.say(TURN)
    first = ok(create(agent, input="Time?", tools=TOOLS, instructions="Old."))
    result = {
        "type": "function_call_output",
        "call_id": first["output"][2]["call_id"],
        "output": "9",
    }
    question = {"role": "user", "content": [{"type": "input_text", "text": "Time?"}]}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = set()
    for body in (
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [question, *references, result]},
        {"input": [question, *first["output"], result]},
    ):
        agent.say("Nine.")
        second = ok(create(agent, tools=TOOLS, **body))
        prompts.add(agent.prompt())
    [prompt] = prompts
    assert TURN.replace("Looking.\n", "Looking.") in prompt and "Old." not in prompt
    ok(create(agent, previous_response_id=second["id"], input="Sure?", max_output_tokens=1))
    assert "Time?" in agent.prompt() and "Nine." in agent.prompt()


def test_it_is_kept_for_its_tenant_and_outlives_the_ingress(tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps({"key-a": "a", "key-b": "b"}))
    options = {"keys_file": tmp_path / "keys.json", "api_key": "operator"}
    asked = {"model": MODEL_NAME, "input": "Hi", "max_output_tokens": 3}
    with closing(open_registry(tmp_path)) as registry:
        with local_server(tiny_model("llama"), registry=registry, **options) as server:
            client = openai_client(server.url, "key-a")
            first, unkept = (client.responses.create(**asked, store=on) for on in (True, False))
        with local_server(tiny_model("llama"), registry=registry, **options) as server:
            own, other = (openai_client(server.url, key).responses for key in ("key-a", "key-b"))
            assert own.retrieve(first.id).output == first.output
            later = own.create(**asked, previous_response_id=first.id)
            assert later.usage.input_tokens > 2 * first.usage.input_tokens - 20
            for client, id in ((other, first.id), (own, unkept.id), (own, "resp_0")):
                with pytest.raises(openai.NotFoundError, match="isn't kept"):
                    client.create(**asked, previous_response_id=id)
            own.delete(first.id)
            with pytest.raises(openai.NotFoundError):
                own.retrieve(first.id)
            assert own.create(**asked, previous_response_id=later.id).output


def test_an_answer_that_cannot_be_kept_is_still_given():
    with local_server(tiny_model("llama"), response_store_bytes=0) as server:
        assert ok(create(server, input="Hi", max_output_tokens=2))["store"] is False


def test_structured_output_and_the_token_limit(server):
    class Answer(pydantic.BaseModel):
        sunny: bool

    asked = {"model": MODEL_NAME, "input": "Sky?", "text_format": Answer}
    assert isinstance(
        server.openai.responses.parse(**asked, max_output_tokens=10**6).output_parsed, Answer
    )
    cut = Response.model_validate(
        ok(create(server, input="Hi", max_output_tokens=3, ignore_eos=True))
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert cut.output[0].status == "incomplete"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "`input` is empty"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "computer_call"}]}, "only messages, reasoning"),
        ({"input": "Hi", "background": True}, "'background' is not supported"),
        ({"input": "Hi", "tool_choice": {"type": "function", "name": "gone"}}, "'gone'"),
    ],
)
def test_what_cannot_be_served_is_named(agent, body, cause):
    assert cause in refusal(create(agent, **body))
