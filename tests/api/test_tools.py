"""Tools and constrained output. The models are random, so only a grammar makes them comply."""

import json
import shutil
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import tokenizers

from support.http_calls import chat, complete, refusal, user
from support.local_server import MODEL_NAME, local_server
from support.tiny_models import tiny_model
from support.tool_templates import HERMES, OBJECT, tool_template

MARKERS = ["<tool_call>", "</tool_call>"]
FORMATS = {
    "hermes": (HERMES, [], ord("<")),
    "qwen": (HERMES, [tokenizers.AddedToken(marker) for marker in MARKERS], 259),
    "special": (HERMES, [tokenizers.AddedToken(marker, special=True) for marker in MARKERS], 259),
    "llama3": (OBJECT.replace("KEY", "parameters"), [], ord("{")),
}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]


class Weather(pydantic.BaseModel):
    place: Place
    hourly: bool


TOOLS = [
    {"type": "function", "function": {"name": "clock"}},
    {
        "type": "function",
        "function": {"name": "weather", "parameters": Weather.model_json_schema()},
    },
]
for schema in (
    TOOLS[1]["function"]["parameters"],
    TOOLS[1]["function"]["parameters"]["$defs"]["Place"],
):
    schema["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather"}}
ASK = {"model": MODEL_NAME, "messages": user("Weather?"), "max_tokens": 240, "seed": 1}


@pytest.fixture(scope="module", params=FORMATS)
def tooled(request, tmp_path_factory):
    call, added, first_token = FORMATS[request.param]
    folder = tmp_path_factory.mktemp("tools") / "model"
    shutil.copytree(tiny_model("llama", vocab_size=261), folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(tool_template(call))
    with local_server(folder) as running:
        running.call_starts_with = first_token
        yield running


def test_a_named_tool_is_called_whole_or_streamed(tooled):
    fields = {**ASK, "tools": TOOLS, "tool_choice": WEATHER}
    [choice] = tooled.openai.chat.completions.create(**fields).choices
    chunks = list(tooled.openai.chat.completions.create(**fields, stream=True))

    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    Weather.model_validate_json(call.function.arguments)
    first, *later = [d for chunk in chunks for d in chunk.choices[0].delta.tool_calls or ()]
    assert (first.function.name, first.type, first.id[:5]) == ("weather", "function", "call_")
    assert all(delta.index == 0 and delta.function.name is None for delta in later)
    assert "".join(d.function.arguments for d in (first, *later)) == call.function.arguments
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_required_calls_one_tool_or_several(tooled):
    reluctant = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {"258": -100}}
    [one] = tooled.openai.chat.completions.create(
        **ASK, **reluctant, parallel_tool_calls=False
    ).choices
    [many] = tooled.openai.chat.completions.create(**ASK, **reluctant).choices

    assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")
    assert len({call.id for call in many.message.tool_calls}) > 1
    for call in many.message.tool_calls[:-1]:
        if call.function.name == "clock":
            assert call.function.arguments == "{}"
        else:
            Weather.model_validate_json(call.function.arguments)


def test_a_strict_tool_leaves_the_model_free_to_answer(tooled):
    fields = {**ASK, "tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 5}
    [choice] = tooled.openai.chat.completions.create(**fields, logit_bias={ord("a"): 100}).choices
    assert (choice.message.content, choice.message.tool_calls) == ("aaaaa", None)


def test_tools_and_a_response_format_allow_either(tooled):
    def ask(first_token):
        answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "sun"}}}
        fields = {"response_format": answer, "parallel_tool_calls": False, "tools": TOOLS}
        bias = {first_token: 100}
        return tooled.openai.chat.completions.create(**ASK, **fields, logit_bias=bias).choices[0]

    assert ask(ord('"')).message.content == '"sun"'
    assert ask(tooled.call_starts_with).finish_reason == "tool_calls"


def test_a_call_and_its_result_go_back_into_the_prompt(tooled):
    [choice] = tooled.openai.chat.completions.create(
        **ASK, tools=TOOLS, tool_choice=WEATHER
    ).choices
    [call] = choice.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "3 degrees<|im_end|>"}
    messages = [*ASK["messages"], choice.message.model_dump(), result]

    tokens = chat(tooled, "", messages=messages, tools=TOOLS, tool_choice="none")[
        "prompt_token_ids"
    ]

    prompt = tooled.engine.prompts.tokenizer.decode(tokens)
    assert json.dumps(json.loads(call.function.arguments), ensure_ascii=False) in prompt
    assert "3 degrees<|im_end|>" in prompt and tokens.count(258) == 4


def test_bad_tools_are_refused(tooled):
    def cause(**fields):
        body = {"messages": user("Hi"), "tools": TOOLS, **fields}
        return refusal(tooled.http.post("/v1/chat/completions", json=body))

    assert "same name" in cause(tools=TOOLS * 2)
    assert "'rain'" in cause(tool_choice={"type": "function", "function": {"name": "rain"}})
    dangling = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/gone"}}}}
    tools = [{"type": "function", "function": dangling}]
    assert "gone" in cause(tools=tools, tool_choice="required")
    call = {"function": {"name": "clock", "arguments": "{oops"}}
    assert "aren't JSON" in cause(messages=[{"role": "assistant", "tool_calls": [call]}])


def test_the_client_parses_structured_output(server):
    answer = server.openai.chat.completions.parse(**ASK, response_format=Weather, n=2)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Weather] * 2


def test_completions_follow_a_schema_too(server):
    digits = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"type": "array", "items": digits, "minItems": 2, "maxItems": 3}
    shape = {"type": "json_schema", "json_schema": {"name": "digits", "schema": schema}}
    answer = complete(server, "Digits:", response_format=shape, max_tokens=200, ignore_eos=False)
    jsonschema.validate(json.loads(answer["choices"][0]["text"]), schema)


def test_a_schema_that_cannot_be_enforced_is_refused(server):
    shape = {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}
    response = server.http.post("/v1/completions", json={"prompt": "a", "response_format": shape})
    assert "colour" in refusal(response)


def test_a_pml_prompt_goes_through_a_tool_loop(tooled):
    source = '<schema><module name="sky">It is cloudy.</module></schema>'
    tooled.http.put("/v1/schemas/sky", content=source).raise_for_status()
    opening = user('<prompt schema="sky"><sky/>Weather?</prompt>')
    fields = {"tools": TOOLS, "prompt_format": "pml"}
    asked = chat(
        tooled,
        "",
        messages=opening,
        tool_choice=WEATHER,
        max_tokens=240,
        ignore_eos=False,
        **fields,
    )
    message = asked["choices"][0]["message"]
    [call] = message["tool_calls"]
    later = [message, {"role": "tool", "content": "<sun/>", "tool_call_id": call["id"]}]
    answer = chat(tooled, "", messages=[*opening, *later], **fields)
    plain = chat(tooled, "", messages=[*user("It is cloudy.\nWeather?"), *later], tools=TOOLS)
    assert answer["prompt_token_ids"] == plain["prompt_token_ids"]
    assert [used["source"] for used in answer["affix"]["spans"]] == ["device"]
