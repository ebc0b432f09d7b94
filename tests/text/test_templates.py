"""All that reads a chat template, on published tokenizers and templates over tiny weights."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from affix.cluster.api.tools.formats import GRANITE, HERMES, call_format
from affix.engine import Engine, Message, Part, Request, Reuse, Sampling
from affix.engine.errors import ModelError, RequestError
from affix.engine.models.checkpoint import inspect_model
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Document, document_parts
from affix.pml import parse_prompt, parse_schema
from support.engines import count_rows
from support.prompts import builder, set_the_date, shown, text_of
from support.tiny_models import CHATML
from support.tool_templates import PUBLISHED, published_model

NOTICE = " ".join(f"Ferry {number} leaves from pier {number % 7}." for number in range(40))
CLOCK = {
    "type": "function",
    "function": {"name": "clock", "description": "The time.", "parameters": {"type": "object"}},
}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "clock", "arguments": {}}}
each_model = pytest.mark.parametrize("name", PUBLISHED)


@pytest.fixture(scope="module")
def engine():
    options = {"dtype": "float32", "device_cache": 2**22, "speculative_tokens": 0}
    return cache(lambda name: Engine(published_model(name), **options))


@cache
def reference(name):
    return AutoTokenizer.from_pretrained(inspect_model(PUBLISHED[name]).folder)


def rendered(name, *turns, **options):
    messages = [{"role": role, "content": content} for role, content in turns]
    options = {"add_generation_prompt": True, "tokenize": False, **options}
    return reference(name).apply_chat_template(messages, **options)


def spelled(prompts, layout):
    return text_of(prompts, layout.prompt)


@each_model
def test_the_head_is_the_templates_opening_on_a_fixed_day(engine, name, monkeypatch, caplog):
    set_the_date(monkeypatch, 2031, 2, 3)
    prompts = engine(name).prompts
    today = spelled(prompts, prompts.chat([Message("user", "Hi.")]))
    assert today == rendered(name, ("user", "Hi."))
    assert ("2031" in today) == (name != "smollm2")
    head = prompts.tokenizer.decode(prompts.framings.head)
    set_the_date(monkeypatch, 2024, 7, 26)
    assert head == rendered(name, ("user", "§")).partition("§")[0]
    assert not [record for record in caplog.records if record.name.startswith("affix.engine.text")]


@each_model
def test_turn_markers_and_the_end_of_a_turn(engine, name):
    prompts = engine(name).prompts
    marker = prompts.turn_marker()
    assert prompts.tokenizer.decode(marker) == rendered(name, ("user", "§")).partition("§")[2]
    assert marker[0] == reference(name).eos_token_id in prompts.tokenizer.stop_tokens


@each_model
@pytest.mark.parametrize("holder", ["system", "user"])
def test_a_turn_computes_only_its_own_text(engine, name, holder, monkeypatch):
    engine = engine(name)
    engine.clear()
    messages = [Message(holder, [Part(NOTICE, span=True)]), Message("user", "Which pier?")]
    rows, known, anchors = count_rows(engine, monkeypatch), 0, set()
    for turn in range(4):
        layout = engine.prompts.chat(messages)
        rows.clear()
        output = engine.generate(Request(layout, Sampling(max_tokens=1), Reuse(anchor_ratio=0.2)))
        if turn:
            assert sum(rows) < len(layout) - known + engine.info.page_size
        known = len(layout)
        anchors.add(output.report.anchors)
        messages += [Message("assistant", f"Pier {turn}."), Message("user", "And the next?")]
    [chosen] = anchors
    assert len(chosen) >= 0.2 * len(layout.shared[0])


@each_model
@pytest.mark.parametrize("positions", ["packed", "schema"])
def test_pmls_turns_are_the_templates(engine, name, positions):
    prompts = engine(name).prompts
    schema = parse_schema(
        '<schema name="s"><system>Be brief.</system>'
        '<module name="shot"><user>Two?</user><assistant>Yes.</assistant></module></schema>'
    )
    prompt = parse_prompt('<prompt schema="s"><shot/><user>Three?</user></prompt>')
    layout = prompts.pml(schema, prompt, positions=positions)
    turns = [("system", "Be brief."), ("user", "Two?"), ("assistant", "Yes."), ("user", "Three?")]
    whole = rendered(name, *turns)
    assert spelled(prompts, layout) == whole
    # The module is one span, which holds the markers between its turns.
    module = whole[whole.index("Two?") : whole.index("Yes.") + 4]
    assert f"{{{module}}}" in shown(prompts, layout.prompt)


@each_model
def test_documents_are_exact_unless_marked_and_read_the_same(engine, name):
    prompts, texts = engine(name).prompts, [f"{NOTICE}\n", 'The "lamp" is lit.']
    question = [Message("user", "When?")]
    plain = prompts.chat(question, documents=[*map(Document, texts)])
    if name == "granite":
        expected = rendered(name, ("user", "When?"), documents=[{"text": each} for each in texts])
    else:
        expected = rendered(name, ("user", "\n\n".join([*texts, "When?"])))
    assert not plain.shared
    assert plain.tokens == prompts.tokenizer.backend.encode(expected, add_special_tokens=False).ids
    marked = prompts.chat(question, documents=[Document(document_parts(each)) for each in texts])
    assert (spelled(prompts, marked), len(marked.shared)) == (expected, 2)


@each_model
def test_the_format_of_calls(engine, name):
    expected = {"granite": GRANITE, "smollm3": replace(HERMES, in_content=True)}
    assert call_format(engine(name).prompts) == expected.get(name)


def test_tools_are_offered_or_refused_by_smollm3(engine):
    prompts, question = engine("smollm3").prompts, Message("user", "Time?")
    first = prompts.chat_template.replace("or tools", "").replace("if tools", "if false")
    older = PromptBuilder(prompts.spec, first)
    assert older.chat([question], tools=[CLOCK]) == prompts.chat([question], tools=[CLOCK])
    with pytest.raises(RequestError, match="ignores tools"):
        prompts.chat([Message("system", "/system_override Be brief."), question], tools=[CLOCK])


@each_model
@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_system_message_stays_in_its_place(engine, name, role):
    history = [("system", "Be brief."), ("user", "Two?"), ("assistant", "Yes.")]
    turns = [*history, (role, "In French."), ("user", "Three?")]
    prompts = engine(name).prompts
    found = spelled(prompts, prompts.chat([Message(*turn) for turn in turns]))
    if name == "smollm3":
        assert found == rendered(name, *history, ("user", "In French.\n\nThree?"))
    else:
        assert found == rendered(name, *history, ("system", "In French."), ("user", "Three?"))


_ALTERNATES = (
    "{% set seen = namespace(turns=0) %}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('only first') if not loop.first }}"
    "{% elif m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('take turns') if (m.role == 'user') != (seen.turns is even) }}"
    "{{ raise_exception('an empty turn') if not m.content }}{% set seen.turns = seen.turns + 1 %}"
    "{% endif %}<{{ m.role }}>{{ m.content }}{{ '()' * m.tool_calls | length }}{% endfor %}"
)
_LISTS = "{% for m in messages if CHOSEN %}<{{ m.role }}>{{ m.content }}{% endfor %}"
TEMPLATES = {
    "alternates": _ALTERNATES,
    "refuses system": "{{ raise_exception('no') if messages[0].role == 'system' }}" + _ALTERNATES,
    "drops system": _LISTS.replace("CHOSEN", "m.role != 'system'"),
    "drops developer": _LISTS.replace("CHOSEN", "m.role != 'developer'"),
    "drops tool": _LISTS.replace("CHOSEN", "m.role != 'tool'"),
    "json": "{{ messages | tojson }}{{ documents | tojson }}",
}
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
_TEXTLESS = {
    "c": Message("assistant", "", {"tool_calls": [CALL]}),
    "r": Message("assistant", "", {"reasoning_content": "Hmm"}),
}


@cache
def custom(template):
    return PromptBuilder(builder("first").spec, TEMPLATES.get(template, template))


def conversation(letters):
    """A message for each letter, whose text is its index."""
    return [
        _TEXTLESS.get(each) or Message(_ROLES[each], f"#{n}.") for n, each in enumerate(letters)
    ]


@pytest.mark.parametrize(
    ("template", "letters", "expected"),
    [
        ("alternates", "uctu", "<user>0<assistant>()<tool>2+3"),
        ("alternates", "uctru", "<user>0<assistant>()<tool>2+4"),
        ("alternates", "uru", "<user>0+2"),
        ("alternates", "uuaau", "<user>0+1<assistant>2+3<user>4"),
        ("alternates", "ssusas", "<system>0+1<user>2+3<assistant>4<user>5"),
        ("alternates", "ucstd", "<user>0<assistant>()<tool>2+3+4"),
        ("refuses system", "suau", "<user>0+1<assistant>2<user>3"),
        ("drops system", "suuasu", "<user>0+1<user>2<assistant>3<user>4+5"),
        ("drops developer", "du", "<system>0<user>1"),
    ],
)
def test_what_a_template_would_refuse_or_drop_is_folded_in_place(template, letters, expected):
    found = spelled(custom(template), custom(template).chat(conversation(letters)))
    assert found.replace("\n\n", "+").replace("#", "").replace(".", "") == expected


@pytest.mark.parametrize("name", [*PUBLISHED, "alternates", "refuses system", "drops system"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(opening=st.text("sd", max_size=2), rest=st.text("sduar", max_size=7))
def test_every_message_is_in_the_prompt_once_and_in_order(engine, name, opening, rest):
    prompts = engine(name).prompts if name in PUBLISHED else custom(name)
    messages = conversation(f"{opening}u{rest}")
    found = spelled(prompts, prompts.chat(messages))
    texts = [message.content for message in messages if message.content]
    assert [
        piece[: piece.index(".") + 1] for piece in found.split("#")[1:] if piece[:1].isdigit()
    ] == [text[1:] for text in texts]


@pytest.mark.parametrize(
    ("template", "letters", "cause"),
    [("drops tool", "uat", "leave out a message of role tool"), ("alternates", "au", "take turns")],
)
def test_what_cannot_be_folded_is_refused(template, letters, cause):
    with pytest.raises(RequestError, match=cause):
        custom(template).chat(conversation(letters))


def test_a_span_inside_json_reads_as_it_would_unmarked():
    prompts, text = custom("json"), 'Two "lines",\nsaid Åse'
    marked = [Part(text, span=True)]
    layout = prompts.chat([Message("tool", marked)], documents=[Document(marked)])
    written = ([{"role": "tool", "content": text}], [{"text": text}])
    assert spelled(prompts, layout) == "".join(json.dumps(v, ensure_ascii=False) for v in written)
    assert len(layout.shared) == 2


def test_a_template_that_breaks_says_so(caplog):
    with pytest.raises(ModelError, match="'today' is undefined"):
        custom("{{ today() }}" + CHATML)
    prompts = custom("{{ tools[0].missing.name if tools }}" + CHATML)
    assert call_format(prompts) is None
    assert "no attribute 'missing'" in caplog.text
    with pytest.raises(RequestError, match=r"fails on these messages.*'missing'"):
        prompts.chat([Message("user", "Time?")], tools=[CLOCK])
