"""The parser of tool calls, however the text is cut into tokens."""

import json
import random
import sys
from itertools import count

import pytest

from affix.cluster.api.tools.formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GEMMA,
    GLM,
    GRANITE,
    HERMES,
    LLAMA3,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    QWEN_XML,
)
from affix.cluster.api.tools.parser import CallParser
from support.turn_formats import FAMILIES, turn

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


def named(arguments):
    return f"[TOOL_CALLS]weather[ARGS]{arguments}"


def spaceless(arguments):
    return hermes(arguments).replace(">\n", ">").replace("\n<", "<")


# How each format writes calls with these arguments.
TURNS = {
    "hermes": (HERMES, lambda *each: "\n".join(map(hermes, each))),
    "spaceless": (HERMES, lambda *each: "".join(map(spaceless, each))),
    "llama3": (LLAMA3, lambda *each: "; ".join(map(llama, each))),
    "granite": (GRANITE, lambda *each: "<|tool_call|>" + listed(*each)),
    "mistral list": (MISTRAL_LIST, lambda *each: "[TOOL_CALLS]" + listed(*each)),
    "mistral named": (MISTRAL_NAMED, lambda *each: "".join(map(named, each))),
}
OSLO = '{"city": "Oslo"}'


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize(
    "broken",
    [
        '{"city": "print("hi") and more", "note": "kept"}',
        '{"city": "a 5" nail", "note": "kept"}',
        '{"city": "print("}") and more", "note": "kept"}',
        '{"city": "print("}}") and more", "note": "kept"}',
        '{"city": "f("} {") kept"}',
        '{"city": "Oslo"}, "note": "kept"}',
        '{"city": "Oslo", "note": "kept}',
        '{"city": "Oslo", "note": "kept\\"}',
        '{"city": ["Oslo", "kept"}',
        "{'city': 'kept'}",
    ],
)
def test_a_malformed_call_is_whole_and_takes_nothing_with_it(turn, broken):
    form, write = TURNS[turn]
    for pieces in cuts(write(broken, OSLO) + "\nDone."):
        content, (first, second) = parse(form, pieces)
        assert first.startswith(broken) and not is_json(first) and "weather" not in first
        assert (second, content) == (OSLO, "Done.")


@pytest.mark.parametrize("turn", TURNS)
def test_text_after_a_stray_quote_is_content(turn):
    form, write = TURNS[turn]
    for pieces in cuts(write('{"city": "a 5" nail"}') + " Done."):
        assert parse(form, pieces)[0] == "Done."


@pytest.mark.parametrize("turn", TURNS)
def test_no_one_slip_loses_a_word_or_the_next_call(turn):
    form, write = TURNS[turn]
    whole = '{"city": "alpha {beta}", "days": [{"gamma": 1}, "delta"], "note": "omega"}'
    slips = [whole[:at] + whole[at + 1 :] for at in range(1, len(whole)) if not whole[at].isalpha()]
    edges = [at for at in range(1, len(whole)) if not whole[at - 1 : at + 1].isalpha()]
    slips += [whole[:at] + extra + whole[at:] for at in edges for extra in '"{}[]\\']
    for slip in slips:
        text = write(slip, OSLO) + "\nDone."
        content, (first, second) = result = parse(form, [text])
        assert result == parse(form, [*text, ""])
        assert all(word in first for word in ("alpha", "beta", "gamma", "delta", "omega")), slip
        assert (second, content) == (OSLO, "Done."), slip


def without(tag, text):
    return text.replace(tag, "", 1)


TWO = tags(city="Oslo", note="dry")
QUOTING = f"Call it so:\n{TWO}\nand wait."


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (
            HERMES,
            f"Ok.\n{hermes(OSLO[:-1])}\n{hermes('{}')}\nSent.",
            "Ok.\nSent.",
            [OSLO, "{}"],
        ),
        (HERMES, without("</tool_call>", hermes(OSLO) * 2), "", [OSLO] * 2),
        (HERMES, hermes(OSLO + "}"), "", [OSLO]),
        (HERMES, hermes(OSLO) + without("<tool_call>", hermes("{}")), "", [OSLO, "{}"]),
        (HERMES, f'{hermes(OSLO)} {{"name": "Oslo"}}', '{"name": "Oslo"}', [OSLO]),
        (GRANITE, f"Ok.<tool_call>{listed(OSLO)}</tool_call>\nSent.", "Ok.\nSent.", [OSLO]),
        (GRANITE, f"Ok.<|tool_call|>{listed(OSLO)}\nSent.", "Ok.\nSent.", [OSLO]),
        (QWEN_XML, without("</function>", tags()) + "\nSent.", "Sent.", ["{}"]),
        (QWEN_XML, without("</tool_call>", tags()) + "\nSent.", "Sent.", ["{}"]),
        (QWEN_XML, tags(city=tags()), "", [json.dumps({"city": tags()})]),
        (HERMES, f"<tool_call>{llama(OSLO)}\n{llama('{}')}</tool_call>", "", [OSLO, "{}"]),
        (HERMES, f'<tool_call>{{"name": "weather"\n</tool_call>{hermes(OSLO)}', "", ["{}", OSLO]),
        (HERMES, '<tool_call>{"name": "wea\n' + hermes(OSLO), '<tool_call>{"name": "wea\n', [OSLO]),
        (LLAMA3, f"{llama(OSLO)[:-1]}; {llama('{}')} Sent.", "Sent.", [OSLO, "{}"]),
        (LLAMA3, f'{llama(OSLO)} A 5" {{nail}}.', 'A 5" {nail}.', [OSLO]),
        (
            LLAMA3,
            llama(f'{{"a": [{llama(1)}, {llama(2)}]}}'),
            "",
            [f'{{"a": [{llama(1)}, {llama(2)}]}}'],
        ),
        (GRANITE, f"<|tool_call|>[{llama(OSLO)[:-1]}, {llama('{}')}", "", [OSLO, "{}"]),
        (
            GRANITE,
            f'<|tool_call|>[{{"arguments": {OSLO}, "name": "weather"] Sent.',
            "Sent.",
            [OSLO],
        ),
        (
            GRANITE,
            f'<|tool_call|>[{{"name": "x"}}, {llama(OSLO)}]',
            '<|tool_call|>[{"name": "x"}, ',
            [OSLO],
        ),
        (MISTRAL_NAMED, named(OSLO[:-1]) + named("{}"), "", [OSLO[:-1], "{}"]),
        (MISTRAL_NAMED, f"[TOOL_CALLS]weather{OSLO}", "", [OSLO]),
        (
            QWEN_XML,
            tags(city=QUOTING, note="dry"),
            "",
            [json.dumps({"city": QUOTING, "note": "dry"})],
        ),
        (QWEN_XML, f"{TWO[:50]}\n{tags(city='Oslo')}", TWO[:50], [OSLO]),
    ],
)
def test_calls_are_found_among_slips(form, text, content, calls):
    for pieces in cuts(text):
        assert parse(form, pieces) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        without("<tool_call>", TWO),
        without("</parameter>\n", TWO),
        TWO.replace("dry\n</parameter>", "dry"),
        TWO.replace("</parameter>\n", ""),
        without("</function>\n", TWO),
        without("</tool_call>", TWO),
        without("</tool_call>", without("<tool_call>", TWO)),
        without("</parameter>", TWO.replace("\n", "")),
    ],
)
def test_an_xml_call_may_lack_a_tag(text):
    both = '{"city": "Oslo", "note": "dry"}'
    for pieces in cuts(f"{text}\n{text}\nDone."):
        assert parse(QWEN_XML, pieces) == ("Done.", [both] * 2)


@pytest.mark.parametrize(
    "value",
    [
        "<parameter=note>\nx\n</parameter>",
        "a\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "a\n</function>\nb",
        "Write <function=weather> or <parameter=note> here",
        hermes(OSLO),
        "",
    ],
)
def test_an_xml_value_may_hold_tags(value):
    assert parse(QWEN_XML, [tags(city=value)]) == ("", [json.dumps({"city": value})])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        *((QWEN_XML, TWO[:end]) for end in range(20, TWO.index("</function>") + 10, 3)),
        (QWEN_XML, TWO.replace("note", "city")),
        (HERMES, '<tool_call>{"name": "weather"'),
        (HERMES, '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
    ],
)
def test_what_would_be_a_shorter_call_stays_content(form, text):
    assert parse(form, [text]) == (text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"const": "7"}, "7", "7"),
        ({"const": 7}, "7", 7),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["None", None]}, "None", "None"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}, {"minLength": 1}]}, "true", "true"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "7", 7),
        ({"oneOf": [{"$ref": "#/$defs/Loop"}, {"type": "null"}]}, "7", "7"),
        ({"$ref": "#/$defs/Loop/anyOf/1"}, "7", "7"),
        ({"type": ["string", "array"]}, "[7]", [7]),
        ({"type": ["integer", "null"]}, "", None),
        ({"type": "string"}, '"7"', '"7"'),
    ],
)
def test_an_xml_value_has_its_schemas_type(schema, text, value):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/a~1b"}]}
    definitions = {"a/b": {"type": "string"}, "Loop": loop, "Root": {"properties": {"x": schema}}}
    parser = CallParser(QWEN_XML, {"weather": {"$ref": "#/$defs/Root", "$defs": definitions}})
    [call] = parser.feed(tags(x=text), last=True)
    assert call.arguments == json.dumps({"x": value})


@pytest.mark.parametrize("form", [HERMES, LLAMA3, GRANITE, MISTRAL_NAMED, QWEN_XML])
def test_work_grows_no_faster_than_the_text(form):
    def steps(text):
        seen = []
        sys.setprofile(lambda *_: seen.append(None))
        try:
            parse(form, [*text, ""])
        finally:
            sys.setprofile(None)
        return len(seen)

    openings = [hermes('{"a": "')[:-14], named('{"a": "'), llama('{"a": ')[:-1], TWO[:50], " "]
    for opening in openings:
        assert steps(form.opener + opening * 160) < 2.5 * steps(form.opener + opening * 80)


def glm(name="weather", **arguments):
    return FAMILIES["glm"].call(name, arguments)


def gemma(body, name="weather"):
    return f"<|tool_call>call:{name}{body}<tool_call|>".replace("'", '<|"|>')


def deepseek(family, *each):
    return turn(FAMILIES[family], "", calls=[("weather", json.loads(own)) for own in each])


QUOTING = f"a {glm(city='b')} </arg_value> </arg_value></tool_call> c"


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (GLM, f"Hm\n{glm()}{glm(city=QUOTING)} Ok", "Hm Ok", [{}, {"city": QUOTING}]),
        (
            GLM,
            glm(city=1984, hourly=True).replace("><", ">\n<"),
            "",
            [{"city": "1984", "hourly": True}],
        ),
        (GLM, glm(city=" a\n").removesuffix("</tool_call>") + glm(), "", [{"city": " a\n"}, {}]),
        (
            GEMMA,
            "Hm" + gemma("{}") + gemma("{city:'\\n\"}<tool_call|>'}"),
            "Hm",
            [{}, {"city": '\\n"}<tool_call|>'}],
        ),
        (
            GEMMA,
            gemma("{city: 1.10, hourly:'true',note:None}"),
            "",
            [{"city": "1.10", "hourly": True, "note": None}],
        ),
        (
            GEMMA,
            gemma("{\"a\":[1,{b c:'d','e:f':-2e3}]}")[:-12],
            "",
            [{"a": [1, {"b c": "d", "e:f": -2e3}]}],
        ),
        (
            DEEPSEEK_V31,
            "Hm" + deepseek("deepseek v3.1", "{}", TRICKY),
            "Hm",
            [{}, json.loads(TRICKY)],
        ),
        (
            DEEPSEEK_V3,
            deepseek("deepseek r1", TRICKY, '{"a": "```"}'),
            "",
            [json.loads(TRICKY), {"a": "```"}],
        ),
    ],
)
def test_calls_of_recent_families_are_found(form, text, content, calls):
    for pieces in cuts(text):
        said, found = parse(form, pieces)
        assert (said, [*map(json.loads, found)]) == (content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (GLM, glm("weathers", city="Oslo")),
        (GLM, glm(city="Oslo", note="b").replace("</arg_value>", "", 1)),
        (GLM, glm(city="Oslo", note="b").replace("<arg_value>b", "b")),
        (GLM, glm(city="Oslo", note="b").replace("note", "city")),
        (GEMMA, gemma("{}", "unknown")),
        (GEMMA, gemma("{city:Oslo}")),
        (GEMMA, gemma("{city:'a',city:'b'}")),
        (GEMMA, gemma("{city:'a,note:'b'}")),
        (GEMMA, gemma("{city:'a'},note:'b'}")),
        (GEMMA, gemma("{city:'a'}<tool_call|> b'}")),
        (GEMMA, gemma("{at:12:30}")),
        (GEMMA, gemma("{n:NaN}")),
        (GEMMA, gemma("{a:" + "[" * 5000 + "]" * 5000 + "b}")),
        (DEEPSEEK_V31, deepseek("deepseek v3.1", "{}").replace("weather", "unknown")),
    ],
    ids=count(),
)
def test_their_malformed_calls_stay_content(form, text):
    for pieces in cuts(text) if len(text) < 500 else [[text]]:
        assert parse(form, pieces) == (text, [])


@pytest.mark.parametrize(
    ("form", "text", "whole_from"),
    [(GLM, glm(city="a", note=glm(city="b")), 0), (GEMMA, gemma("{a:{b:1},city:'}',n:12}"), -12)],
)
def test_a_call_that_is_cut_off_is_never_a_shorter_one(form, text, whole_from):
    for end in range(len(text) + whole_from):
        assert parse(form, [text[:end]]) == (text[:end], [])
