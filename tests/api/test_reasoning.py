"""Reasoning: apart from the content, never searched for calls, and ahead of any constraint."""

import json

import pytest

from affix.cluster.api.generation.output_parser import ReasoningSplitter, Tags, Thinking
from affix.cluster.api.tools.harmony import ANALYSIS, COMMENTARY, FINAL, NEXT, ChannelSplitter
from support.http_calls import chat, user
from support.local_server import MODEL_NAME
from support.scripted import scripted_server
from support.tool_templates import tool_model

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
CLOCK = {"name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
TOOLS = [{"type": "function", "function": CLOCK | {"strict": True}}]
SUN = {"type": "json_schema", "json_schema": {"schema": {"const": "sun"}}}


@pytest.fixture(scope="module", params=["text", "tokens", "special", "always"])
def thinker(request, tmp_path_factory):
    """`opening` is what its answers begin with."""
    tokens, always = [] if request.param == "text" else TAGS, request.param == "always"
    thinks, special = "always" if always else "switch", request.param == "special"
    model = tool_model(tmp_path_factory.mktemp("thinker"), "hermes", tokens, special, thinks)
    with scripted_server(model, reasoning_parser="auto") as server:
        server.opening = "" if always else "<think>\n"
        yield server


def message(server, answer, **fields):
    server.say(answer)
    return chat(server, "Hi", max_tokens=200, ignore_eos=False, **fields)["choices"][0]["message"]


@pytest.mark.parametrize("verbatim", [False, True])
@pytest.mark.parametrize(
    ("opened", "text", "thought", "answer"),
    [
        (
            False,
            "\n<think>\nA < b.\n\nSo\n</think>\n\nYes </think> ",
            "A < b.\n\nSo",
            "Yes </think> ",
        ),
        (True, "Hm </thin</think>No", "Hm </thin", "No"),
        (False, " <thin king> <think>", "", " <thin king> <think>"),
        (False, "<think> cut off \n", "cut off", ""),
        (False, "<th", "", "<th"),
    ],
)
def test_how_the_text_is_cut_changes_nothing(opened, text, thought, answer, verbatim):
    for pieces in ([text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text)))):
        splitter = ReasoningSplitter(Thinking(Tags(*TAGS[:2]), opened), verbatim)
        fed = [splitter.feed(piece, n == len(pieces)) for n, piece in enumerate(pieces, 1)]
        found = tuple(map("".join, zip(*fed, strict=True)))
        assert "".join(found) == text if verbatim else found == (thought, answer)


TO_CLOCK = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"


@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        (f"{ANALYSIS}A<|end|>{NEXT}{ANALYSIS}B{NEXT}{FINAL}Yes<|end|>", "A<|end|>\n\nB", "Yes"),
        (
            f"{COMMENTARY}Wait.{NEXT}<|channel|>final <|constrain|>json<|message|>1",
            "",
            "Wait.\n\n1",
        ),
        (" to=functions.clock<|channel|>commentary json<|message|>{}", "", TO_CLOCK),
        ("<|channel|>analysis to=functions.clock code<|message|>{}", "", TO_CLOCK),
        (f"{ANALYSIS}Cut{NEXT}<|channel|>fin", "Cut", ""),
        (
            "<|channel|>analysis to=python<|message|>1",
            "",
            "<|channel|>analysis to=python<|message|>1",
        ),
        ("a", "", "a"),
    ],
)
def test_harmonys_messages_go_by_their_headers(text, thought, answer):
    for pieces in ([text], [*text, ""], *([text[:at], text[at:]] for at in range(len(text)))):
        splitter = ChannelSplitter()
        fed = [splitter.feed(piece, n == len(pieces)) for n, piece in enumerate(pieces, 1)]
        assert tuple(map("".join, zip(*fed, strict=True))) == (thought, answer)


def test_it_comes_apart_whole_or_streamed_and_holds_no_call(thinker):
    answer = f"{thinker.opening}Maybe {CALL}?\n</think>\n\nNo need."
    tools = [{"type": "function", "function": CLOCK}]
    whole = message(thinker, answer, tools=tools)
    assert (whole["reasoning"], whole["content"]) == (f"Maybe {CALL}?", "No need.")
    assert whole["reasoning_content"] == whole["reasoning"] and "tool_calls" not in whole
    assert "reasoning" not in message(thinker, answer, include_reasoning=False)
    thinker.say(answer)
    stream = thinker.openai.chat.completions.create(
        model=MODEL_NAME, messages=user("Hi"), tools=tools, stream=True
    )
    deltas = [chunk.choices[0].delta.model_dump() for chunk in stream]
    for name in ("reasoning", "content"):
        assert "".join(delta.get(name) or "" for delta in deltas) == whole[name]


def test_a_strict_tool_allows_reasoning_then_text_then_calls(thinker):
    message(thinker, "?", tools=TOOLS)
    thought = f"{thinker.opening}Hm.\n</think>\n\n"
    for answer in (CALL, f"Let me look.\n{CALL}\n{CALL}", "Noon."):
        assert thinker.allows(thought + answer)
        assert thinker.allows(answer) == bool(thinker.opening)
    assert not thinker.allows(thought + "Look: " + CALL.replace("clock", "watch"))


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"response_format": SUN}, '"sun"'),
        ({"guided_choice": ["sun", "rain"]}, "rain"),
        ({"tools": TOOLS, "tool_choice": "required"}, CALL),
    ],
)
def test_a_constraint_starts_after_the_reasoning(thinker, fields, answer):
    message(thinker, "?", **fields)
    assert thinker.allows(f"{thinker.opening}Any {{ text.\n</think>\n\n{answer}")
    assert thinker.allows(answer) == bool(thinker.opening)
    assert not thinker.allows(f"{thinker.opening}Hm.</think>\n\nWell, {answer}")


def test_it_goes_back_to_the_template_under_either_name(thinker):
    for name in ("reasoning", "reasoning_content"):
        turn = {"role": "assistant", "content": "A", name: "Because"}
        chat(thinker, "", messages=[*user("Hi"), turn, *user("Why?")])
        assert "<think>\nBecause\n</think>\n\nA" in thinker.prompt()


def test_without_a_parser_it_stays_in_content_that_has_no_format(tmp_path):
    with scripted_server(tool_model(tmp_path, thinks="switch")) as server:
        thought = f"<think>\n{CALL}\n</think>"
        whole = message(server, f"{thought}\n\n{CALL}", tools=TOOLS)
        assert (whole["content"], len(whole["tool_calls"])) == (thought, 1)
        assert "reasoning" not in whole
        whole = message(server, '<think>Hm</think>\n\n"sun"', response_format=SUN)
        assert (json.loads(whole["content"]), whole["reasoning"]) == ("sun", "Hm")


def test_the_effort_sets_the_templates_switch(tmp_path):
    def thinks(**fields):
        chat(server, "Hi", **fields)
        return not server.prompt().endswith("</think>\n\n")

    with scripted_server(tool_model(tmp_path, thinks="switch"), reasoning_effort="none") as server:
        assert not thinks() and thinks(reasoning_effort="low")
        assert not thinks(reasoning_effort="high", chat_template_kwargs={"enable_thinking": False})
