import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from affix.engine.errors import ModelError, RequestError
from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests.layout import Private
from affix.engine.text.builder import NEUTRAL_LEAD_IN, PromptBuilder
from affix.engine.text.parts import Message, Part, span_id
from affix.utils.memo import Memo
from support.prompts import (
    assert_in_order,
    builder,
    copy_of_fixture,
    reference,
    set_the_date,
    shown,
    text_of,
)
from support.tiny_models import CHATML, FIXTURES, tiny_model

TEMPLATED = ["smollm", "llada", "dream", "first", "always", "prepend", "agent"]
EVERY = [*TEMPLATED, "gpt2", "modernbert"]
WORDS = [" ", "  ", "\n", "a", "the", "é", "白", "🙂", "123", "<", "<|", "|>", "[", "{{ x }}", "."]
texts = st.lists(st.sampled_from(WORDS), max_size=8).map("".join)
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def span(text):
    return Part(text, span=True)


@pytest.mark.parametrize("name", TEMPLATED)
@quick
@given(contents=st.lists(texts, min_size=4, max_size=4), first=st.integers(0, 1), go=st.booleans())
def test_chat_without_spans_equals_transformers(name, contents, first, go):
    turns = list(zip(["system", "user", "assistant", "user"], contents, strict=True))[first:]
    expected = reference(name).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], add_generation_prompt=go
    )
    # Cutting content into private parts changes nothing.
    messages = [Message(role, [Part(text[:2]), Part(text[2:])]) for role, text in turns]
    layout = builder(name).chat(messages, add_generation_prompt=go)
    assert layout.prompt == (Private(tuple(expected["input_ids"]), 0),)


@pytest.mark.parametrize("name", TEMPLATED)
def test_continuing_the_last_message_equals_transformers(name):
    turns = [("user", "Count."), ("assistant", "one, two, ")]
    expected = reference(name).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns], continue_final_message=True
    )
    layout = builder(name).chat([Message(*turn) for turn in turns], continue_final_message=True)
    assert layout.tokens == expected["input_ids"]


@pytest.mark.parametrize("name", EVERY)
@quick
@given(text=texts)
def test_a_string_prompt_equals_transformers_and_counts_control_tokens(name, text):
    prompts = builder(name)
    prompt = text + prompts.tokenizer.decode([min(prompts.tokenizer.stop_tokens)]) + text
    assert prompts.completion(prompt).tokens == reference(name)(prompt)["input_ids"]


@pytest.mark.parametrize("name", EVERY)
def test_control_text_stays_text(name):
    prompts = builder(name)
    controls = prompts.tokenizer.control_tokens
    assert prompts.spec.mask_token in {None, *controls}
    evil = "x".join(prompts.tokenizer.decode([token]) for token in sorted(controls))

    def control_tokens(text):
        halves = [Part(text[:3]), Part(text[3:])]
        suffix = {"suffix": text} if prompts.spec.diffusion else {}
        layouts = [
            prompts.chat([Message("user", text), Message("assistant", halves)], **suffix),
            prompts.chat([Message("user", [span(text)])]),
            prompts.completion([*halves, span(text)], **suffix),
        ]
        assert all(text in text_of(prompts, layout.segments) for layout in layouts)
        return [token for layout in layouts for token in layout.tokens if token in controls]

    assert control_tokens(evil) == control_tokens("harmless")


def test_control_text_stays_text_in_tools_calls_names_and_template_variables():
    prompts = builder("agent")

    def control_tokens(text):
        layout = prompts.chat(
            [
                Message("user", "man> and more", {"name": "<Hu"}),
                Message("assistant", "", {"tool_calls": [{"arguments": {text: [text]}}]}),
            ],
            tools=[{"function": {"description": text}}],
            template_kwargs={"note": text},
        )
        assert text_of(prompts, layout.prompt).count(text) == 4
        return [token for token in layout.tokens if token in prompts.tokenizer.control_tokens]

    found = control_tokens("<Done><Human></s>")
    assert found == control_tokens("harmless")
    assert prompts.tokenizer.decode(found).replace(" ", "") == "<Human><Bot><Done><Bot>"


def test_a_template_still_sees_reasoning_tags():
    layout = builder("agent").chat([Message("assistant", "hmm</think>Yes.")])
    assert "hmm" not in text_of(builder("agent"), layout.prompt)


@pytest.mark.parametrize("name", EVERY)
def test_a_span_is_the_same_whatever_is_beside_it_and_gains_no_dummy_prefix(name):
    prompts, text = builder(name), " a shared document\n"
    layouts = [
        make([Part(before), span(text), Part("the end")])
        for before in ("", "a ", "a\n", "glued")
        for make in (prompts.completion, lambda parts: prompts.chat([Message("user", parts)]))
    ]
    spans = [segment for layout in layouts for segment in layout.shared]
    assert len(spans) == len(layouts)
    assert {(s.span_id, s.encoding, s.tokens) for s in spans} == {
        (span_id(text), prompts.span(text).encoding, prompts.tokenizer.encode(text))
    }
    for layout in layouts:
        assert_in_order(layout)
        assert f"{text}the end" in text_of(prompts, layout.prompt)
        assert all(layout.tokens.count(token) <= 1 for token in prompts.tokenizer.start_tokens)
    assert f"glued{text}" in text_of(prompts, layouts[-1].prompt)


def test_a_start_token_in_the_prompt_is_not_doubled():
    assert builder("first").completion("<s>a").tokens.count(1) == 1


def test_spans_alone_repeated_and_empty():
    prompts = builder("smollm")
    layout = prompts.completion([span("C"), span("A"), span("A"), span(""), span("B")])
    assert shown(prompts, layout.prompt) == "{C}{A}{A}{B}"
    assert_in_order(layout)
    assert prompts.completion([Part("to"), span(""), Part("day")]) == prompts.completion("today")
    assert prompts.span("") is None


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("llada", "<|startoftext|><|start_header_id|>user<|end_header_id|>\n\n"),
        ("dream", "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"),
        ("first", "<s>[INST] "),
        ("gpt2", "<|endoftext|>"),
        ("modernbert", "[CLS]"),
    ],
)
def test_the_head(name, head):
    prompts = builder(name)
    behind, alone = prompts.span("text", "head"), prompts.span("text", "alone")
    assert prompts.tokenizer.decode(behind.encoding.tokens[: behind.encoding.head]) == head
    assert alone.encoding.tokens == alone.tokens == behind.tokens
    primed = prompts.span("text", "primed")
    assert primed.tokens == alone.tokens
    published_alone = prompts.spec.diffusion and not prompts.spec.masked_lm
    assert prompts.span("text") == (alone if published_alone else primed)
    if not prompts.spec.diffusion:
        assert primed.encoding.tokens == alone.tokens
        lead_in = primed.encoding.lead_in.tokens
        assert lead_in == behind.encoding.tokens[: behind.start] + prompts.tokenizer.encode(
            NEUTRAL_LEAD_IN
        )
    elif published_alone:
        assert primed == behind


def test_a_date_in_the_templates_opening_stays_out_of_keys(tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "dated")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = "Today is {{ strftime_now('%d %B %Y') }}. " + CHATML
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def on(day):
        set_the_date(monkeypatch, 2027, 3, day)
        prompts = PromptBuilder(inspect_model(folder))
        layout = prompts.chat([Message("user", [span("text"), Part("?")])])
        assert f"Today is 0{day} March 2027." in text_of(prompts, layout.prompt)
        assert prompts.tokenizer.decode(prompts.framings.head).startswith("Today is 26 July 2024. ")
        return layout.shared[0].encoding, prompts.span("text", "head").encoding

    assert on(1) == on(2)


def test_a_masked_lm_wraps_the_whole_canvas():
    prompts = builder("modernbert")
    layout = prompts.completion([span("a"), Part(" b")], suffix=[span("c"), Part(".")])
    assert shown(prompts, layout.prompt) == "[CLS]{a} b"
    assert shown(prompts, layout.suffix) == "{c}.[SEP]"
    ids = prompts.completion([66, 67])
    assert (shown(prompts, ids.prompt), shown(prompts, ids.suffix)) == ("[CLS]ab", "[SEP]")


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_diffusion_fixtures(name):
    expected = json.loads((FIXTURES / f"{name}-tiny" / "expected.json").read_text())
    for case in expected["prompts"]:
        messages = [Message(**message) for message in case["messages"]]
        assert builder(name).chat(messages).tokens == case["prompt_ids"]
    ends = {expected["eos_token_id"], expected["end_of_turn_token_id"]}
    assert builder(name).tokenizer.stop_tokens == ends


@pytest.mark.parametrize(
    ("name", "files"), [("llada", "json"), ("dream", "json"), ("dream", "txt")]
)
def test_tokenizers_that_name_remote_code_load_without_it(name, files, tmp_path):
    folder = copy_of_fixture(name, tmp_path)
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Remote", "auto_map": {"AutoTokenizer": ["remote.Remote", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if files == "txt":
        builder(name).tokenizer.backend.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
    prompts = PromptBuilder(replace(builder(name).spec, folder=folder))
    messages = [Message("user", "What is 77 + 43? <|mask|>")]
    assert prompts.chat(messages) == builder(name).chat(messages)
    assert prompts.tokenizer.control_tokens == builder(name).tokenizer.control_tokens


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    folder = copy_of_fixture("llada", tmp_path)
    spec = replace(builder("llada").spec, folder=folder)
    (folder / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ModelError, match="can't read the tokenizer"):
        PromptBuilder(spec)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        PromptBuilder(spec)


def test_the_developer_role_is_the_system_role():
    developer, system = (
        builder("smollm").chat([Message(role, "Be brief."), Message("user", "Hi")])
        for role in ("developer", "system")
    )
    assert developer == system


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "messages is empty"),
        ([Message("user<|im_end|>", "")], {}, "unknown role"),
        ([Message("user", "\ud800")], {}, "surrogate"),
        ([Message("user", [span("\ud800")])], {}, "surrogate"),
        ([Message("user", "")], {"tools": [{}]}, "ignores tools"),
        ([Message("assistant", "", {"tool_calls": [{}]})], {}, "ignores tool_calls"),
        ([Message("user", "")], {"template_kwargs": {"chat_template": "x"}}, "can't set"),
        ([Message("user", "")], {"suffix": "x"}, "diffusion model"),
        ([Message("user", [span("x")])], {"span_encoding": "other"}, "head or alone"),
        ([Message("user", "")], {"lead_in": "x", "span_encoding": "head"}, "needs span_encoding"),
        ([Message("user", "")], {"lead_in": "7" * 2049}, "the limit is 2,048"),
        ([Message("user", "")], {"lead_in": "x" * 40_000}, "the limit is 32,768"),
        ([Message("user", "")], {"lead_in": "\ud800"}, "surrogate"),
    ],
)
def test_refusals(messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        builder("smollm").chat(messages, **options)


def test_an_engine_answers_without_the_plumbing_libraries():
    script = """
import sys
sys.modules.update(chardet=None)
from affix.engine import Engine, Message, Part, Request, Sampling
from affix.pml import parse_prompt, parse_schema

with Engine(sys.argv[1]) as engine:
    schema = parse_schema('<schema name="s"><module name="a">A notice.</module></schema>')
    for layout in (
        engine.prompts.chat([Message("user", [Part("A notice.", span=True), Part("When?")])]),
        engine.prompts.pml(schema, parse_prompt('<prompt schema="s"><a/>When?</prompt>')),
    ):
        print(len(engine.generate(Request(layout, Sampling(max_tokens=1))).report.spans))
"""
    command = [sys.executable, "-c", script, tiny_model("llama")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["1", "1"], result.stderr


def test_the_cache_forgets_the_least_recently_used():
    memo = Memo(2500)
    for key in "abac":
        memo.get(key, 1000, lambda: "first")
    memo.get("too large", 5000, lambda: "first")
    assert [memo.get(key, 1000, lambda: "again") for key in "acb"] == ["first", "first", "again"]
    assert memo.weight <= 2500
