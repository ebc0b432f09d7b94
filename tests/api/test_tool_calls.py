"""The parser of tool calls, however the text is cut into tokens."""

import json
import random

import pytest

from affix.cluster.api.openai.tool_calls import HERMES, LLAMA3, CallParser

TRICKY = json.dumps({"city": 'a "}" \\ </tool_call> {', "days": [{"n": 1}]})


def hermes(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(arguments):
    return f'{{"name": "weather", "parameters": {arguments}}}'


def parse(form, pieces):
    parser, content, calls = CallParser(form, {"weather"}), "", []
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
    ],
)
def test_calls_are_found(form, text, content, calls):
    for pieces in cuts(text):
        assert parse(form, pieces) == (content, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA3])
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
    ],
)
def test_anything_else_stays_content(form, text):
    for pieces in cuts(text):
        assert parse(form, pieces) == (text, [])


def test_arguments_stream_before_the_call_ends():
    events = CallParser(HERMES, {"weather"}).feed(hermes(TRICKY)[:60])
    assert "".join(event.arguments for event in events) == TRICKY[:15]
