"""The parser of tool calls, however the text is cut into tokens."""

import json
import random

import pytest

from affix.cluster.api.tools.formats import (
    GRANITE,
    HERMES,
    LLAMA3,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    QWEN_XML,
)
from affix.cluster.api.tools.parser import CallParser

TRICKY = json.dumps({"city": 'a "}" \\ </tool_call> {', "days": [{"n": 1}]})
PROPERTIES = {"city": {"type": "string"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
FUNCTIONS = {"weather": {"properties": PROPERTIES | {"hourly": {"type": "boolean"}}}}
CODE = "  a = '</parameter></tool_call>'\n\nb"


def tags(name="weather", **arguments):
    listed = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call>"


def listed(*each):
    return (
        "["
        + ", ".join(f'{{"name": "weather", "arguments": {own}, "id": "a"}}' for own in each)
        + "]"
    )


def hermes(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(arguments):
    return f'{{"name": "weather", "parameters": {arguments}}}'


def parse(form, pieces):
    parser, content, calls = CallParser(form, FUNCTIONS), "", []
    for index, piece in enumerate(pieces, 1):
        for event in parser.feed(piece, last=index == len(pieces)):
            if isinstance(event, str):
                content += event
            elif event.name:
                assert (event.name, event.index) == ("weather", len(calls))
                calls.append(event.arguments)
            else:
                calls[event.index] += event.arguments
    return content, calls


def cuts(text):
    yield [text]
    yield [*text, ""]
    generator = random.Random(0)
    for _ in range(20):
        ends = sorted(generator.choices(range(len(text) + 1), k=4))
        yield [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, hermes(TRICKY), "", [TRICKY]),
        (HERMES, f"Let me see.\n{hermes('{}')}\n{hermes(TRICKY)}\n", "Let me see.", ["{}", TRICKY]),
        (HERMES, f"{hermes('{}')}\nDone. ", "Done. ", ["{}"]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "weather"}', "", ['{"a": 1}']),
        (HERMES, '<tool_call>{"name": "weather"}</tool_call>', "", ["{}"]),
        (HERMES, '<tool_call>{"name": "weather", "arguments": {"ci', "", ['{"ci']),
        (LLAMA3, llama(TRICKY), "", [TRICKY]),
        (LLAMA3, f"\n{llama('{}')}; {llama(TRICKY)}", "", ["{}", TRICKY]),
        (LLAMA3, '{"type": "function", "name": "weather", "parameters": {}}', "", ["{}"]),
        (GRANITE, "<|tool_call|>" + listed("{}", TRICKY), "", ["{}", TRICKY]),
        (GRANITE, f"So: <tool_call>{listed('{}')}\n", "So:", ["{}"]),
        (
            GRANITE,
            '<|tool_call|>[{"arguments": {"a": 1}, "name": "weather"}] Ok',
            "Ok",
            ['{"a": 1}'],
        ),
        (MISTRAL_LIST, "[TOOL_CALLS] " + listed(TRICKY), "", [TRICKY]),
        (MISTRAL_NAMED, f"[TOOL_CALLS]weather[ARGS]{TRICKY}" * 2, "", [TRICKY] * 2),
        (MISTRAL_NAMED, "Hm[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{}", "Hm", ["{}"]),
        (QWEN_XML, f"Hm\n\n{tags()}\n{tags(city=CODE)}", "Hm", ["{}", json.dumps({"city": CODE})]),
        (
            QWEN_XML,
            tags(city=1984, hourly="True", note="None", days="[1]").removesuffix("</tool_call>"),
            "",
            ['{"city": "1984", "hourly": true, "note": null, "days": [1]}'],
        ),
    ],
)
def test_calls_are_found(form, text, content, calls):
    for pieces in cuts(text):
        assert parse(form, pieces) == (content, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA3, GRANITE, MISTRAL_NAMED, QWEN_XML])
@pytest.mark.parametrize(
    "text",
    [
        " Plain text, a < b. \n",
        "Almost <tool_cal",
        "Write <tool_call> and then JSON.",
        "<tool_call>\n",
        '<tool_call>{"name": "wea',
        "<tool_call>{not json}</tool_call>",
        hermes("{}", name="unknown"),
        '{"name": "Ada", "parameters": {"born": 1815}} is JSON',
        f"For example: {llama('{}')}",
        "  ",
        "<|tool_call|>[1, 2]",
        "[TOOL_CALLS]unknown[ARGS]{} and [TOOL_CALLS]wea",
        tags(name="unknown", city="Oslo") + " then",
        tags(city="Oslo")[:50],
    ],
)
def test_anything_else_stays_content(form, text):
    for pieces in cuts(text):
        assert parse(form, pieces) == (text, [])


def test_arguments_stream_before_the_call_ends():
    events = CallParser(HERMES, FUNCTIONS).feed(hermes(TRICKY)[:60])
    assert "".join(event.arguments for event in events) == TRICKY[:15]
