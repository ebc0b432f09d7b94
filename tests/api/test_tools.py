"""Tools and constrained output. The models are random, so only a grammar makes them comply."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from support.http_calls import chat, complete, refusal, user
from support.local_server import MODEL_NAME, local_server
from support.tool_templates import tool_model

MARKERS = ["<tool_call>", "</tool_call>"]
# The template, the markers that have tokens, whether those are special, and a call's first token.
FORMATS = {
    "hermes": ("hermes", [], False, ord("<")),
    "qwen": ("hermes", MARKERS, False, 259),
    "special": ("hermes", MARKERS, True, 259),
    "told": ("told", [], False, ord("<")),
    "llama3": ("llama3", [], False, ord("{")),
    "xml": ("xml", MARKERS, False, 259),
    "granite": ("granite", ["<|tool_call|>"], True, 259),
    "mistral list": ("mistral list", ["[TOOL_CALLS]"], True, 259),
    "mistral named": ("mistral named", ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"], True, 259),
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
    *options, first_token = FORMATS[request.param]
    with local_server(tool_model(tmp_path_factory.mktemp("tools"), *options)) as running:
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
    assert json.dumps(json.loads(call.function.arguments)["place"], ensure_ascii=False) in prompt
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


def test_every_turn_that_it_gives_is_taken_back(tooled):
    """Several calls, of which the last is cut off, with fields that other clients add."""
    reluctant = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {"258": -100}}
    message = tooled.openai.chat.completions.create(**ASK, **reluctant).choices[0].message
    calls = [call.model_dump() for call in message.tool_calls]
    calls.append({"id": "cut", "function": {"name": "weather", "arguments": '{"pla'}})
    turn = {
        "role": "assistant",
        "tool_calls": calls,
        "provider_specific_fields": {},
        "reasoning": "Hm",
    }
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {index};"}
        for index, call in enumerate(calls)
    ]
    answer = chat(tooled, "", messages=[*ASK["messages"], turn, *results], tools=TOOLS)
    prompt = tooled.engine.prompts.tokenizer.decode(answer["prompt_token_ids"]).partition(
        "Weather?"
    )[2]
    assert prompt.count("clock") + prompt.count("weather") == len(calls) > 2
    assert all(result["content"] in prompt for result in results) and "pla" in prompt


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(tooled):
    paths = {"type": "array", "items": {"type": "string", "format": "path"}, "uniqueItems": True}
    function = {"name": "open", "parameters": {"type": "object", "properties": {"paths": paths}}}
    body = {"messages": user("Hi"), "tool_choice": "required", "max_tokens": 4}
    for strict, status in ((False, 200), (True, 400)):
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        response = tooled.http.post("/v1/chat/completions", json=body | {"tools": tools})
        assert response.status_code == status


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(tooled):
    clock = {"type": "function", "function": {"name": "clock"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}
    fields = {"max_tokens": 200, "ignore_eos": False, "tools": TOOLS}
    answer = chat(tooled, "Hi", tool_choice=choice, **fields)
    calls = answer["choices"][0]["message"]["tool_calls"]
    assert {call["function"]["name"] for call in calls} == {"clock"}
    assert answer["prompt_token_ids"] == chat(tooled, "Hi", tools=TOOLS)["prompt_token_ids"]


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
