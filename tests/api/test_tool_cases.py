"""Slips that models make and requests that clients send, over HTTP, with a scripted model."""

import json
from contextlib import ExitStack
from functools import cache
from itertools import permutations

import pytest

from support.http_calls import ok, refusal, user
from support.scripted import scripted_server
from support.tiny_models import FIXTURES
from support.tool_templates import tool_model

CASES = FIXTURES / "tool_cases"
LOOK_AHEAD = {"type": "string", "pattern": "^(?!tmp)[a-z]+$"}


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    @cache
    def start(template):
        folder = tool_model(tmp_path_factory.mktemp("cases"))
        (folder / "chat_template.jinja").write_text((CASES / template).read_text())
        return stack.enter_context(scripted_server(folder, reasoning_parser="auto"))

    with ExitStack() as stack:
        yield start


def said(answer):
    message = answer["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return message["content"], [(call["name"], json.loads(call["arguments"])) for call in calls]


def says(content, *calls):
    return lambda answer, server, case: said(answer) == (content, list(calls))


def prompt_holds(*texts):
    def check(answer, server, case):
        tokens = answer.get("tokens")
        prompt = server.engine.prompts.tokenizer.decode(tokens) if tokens else server.prompt()
        places = [prompt.index(text) for text in texts]
        return places == sorted(places)

    return check


def allows(*calls):
    written = [f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in calls]
    return lambda answer, server, case: all(map(server.allows, written or [case["model_says"]]))


def is_unparsed(answer, server, case):
    [(key, text)] = answer["content"][0]["input"].items()
    return key == "unparsed" and text == '{"text": "print("hi") and more", "path": "a.py"}'


def answers_yes(answer, server, case):
    return said(answer) == ('"yes"', []) and answer["choices"][0]["finish_reason"] == "stop"


RIGHT = {
    "brace-missing-second-call-lost": says(
        "Ok.\nBoth are on their way.", ("save", {"path": "a"}), ("clock", {})
    ),
    "lookahead-beside-strict-tool": allows(("rename", '{"to": "a"}'), ("clock", "{}")),
    "lookahead-in-lenient-tool": allows(("rename", '{"to": "a"}'), ("clock", "{}")),
    "messages-stray-quote": is_unparsed,
    "reasoning-only-turn-sent-back": prompt_holds("Go.", "Go on."),
    "results-out-of-order": prompt_holds("Oslo", "Cairo", "-4", "35"),
    "stop-inside-reasoning": answers_yes,
    "text-after-tool-result": prompt_holds("12:00", "Keep it short."),
    "tool-without-description": prompt_holds("clock"),
    "xml-closer-omitted": says("Ok.", ("read", {"path": "a.txt", "first": 3})),
    "xml-opener-omitted": says("Ok.", ("read", {"path": "a.txt"})),
    "xml-optional-order": allows(),
    "xml-types": says("Ok.", ("tag", {"version": "7", "zip": "90210", "order": "123"})),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in CASES.glob("*.json")))
def test_each_case_has_its_right_result(serving, name):
    case = json.loads((CASES / f"{name}.json").read_text())
    server = serving(case.get("template", "hermes.jinja"))
    only_choice = case["body"].get("structured_outputs", {}).get("choice", [])
    server.say(*only_choice or filter(None, [case.get("model_says")]))
    answer = ok(server.http.post(case["route"], json=case["body"]))
    assert RIGHT[name](answer, server, case), answer


def force(server, parameters, strict=False):
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}
    ]
    body = {"messages": user("Go."), "tools": tools, "tool_choice": "required", "max_tokens": 1}
    return server.http.post("/v1/chat/completions", json=body)


def xml_call(*arguments):
    listed = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments)
    return f"<tool_call>\n<function=f>\n{listed}</function>\n</tool_call>"


def test_xml_arguments_come_in_any_order_and_once_each(serving):
    server = serving("xml.jinja")
    properties = {"a": {"type": "integer"}, "b": {"type": "string"}, "c": {"enum": ["x", 7]}}
    ok(force(server, {"properties": properties, "required": ["b"]}))
    for count in range(4):
        for keys in permutations("abc", count):
            assert server.allows(xml_call(*((key, 7) for key in keys))) == ("b" in keys)
    assert server.allows(xml_call(("c", "x"), ("b", "x")))
    assert not server.allows(xml_call(("b", 7), ("a", 7), ("a", 7)))
    assert not server.allows(xml_call(("b", 7), ("a", "x")))


def test_every_xml_argument_can_be_written(serving):
    server, keys = serving("xml.jinja"), [f"p{number}" for number in range(70)]
    ok(force(server, {"properties": {key: {"const": "7"} for key in keys}, "required": keys[-1:]}))
    assert server.allows(xml_call(*((key, 7) for key in keys)))
    ok(force(server, {"type": "object"}))
    assert server.allows(xml_call(("any", "thing")))


@pytest.mark.parametrize("template", ["hermes.jinja", "xml.jinja"])
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (LOOK_AHEAD, "look-around"),
        ({"type": "array", "items": {"anyOf": [LOOK_AHEAD]}}, "look-around"),
        ({"type": "string", "pattern": r"\bword\b"}, "not supported"),
        ({"type": "string", "pattern": r"(a)\1"}, "backreferences"),
        ({"patternProperties": {"^(?!_)": {}}, "additionalProperties": False}, "look-around"),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_pattern(serving, template, schema, reason):
    server, parameters = serving(template), {"properties": {"a": schema, "n": {"type": "integer"}}}
    message = refusal(force(server, parameters, strict=True))
    assert "'f'" in message and reason in message
    ok(force(server, parameters))
    for value, right in ((7, True), ("true", False)):
        call = f'<tool_call>\n{{"name": "f", "arguments": {{"n": {value}}}}}\n</tool_call>'
        assert server.allows(xml_call(("n", value)) if "xml" in template else call) == right
