"""A checkpoint's tokenizer is read as published, and an answer goes back as it came."""

import io
import json
import shutil
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers

from affix.engine import Message, Request, Sampling
from affix.engine.decoding.sequence import Answer
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.tokenizer import TextStream, Tokenizer
from support.prompts import builder

SAMPLES = ["x =  5", "In 2024,\n  12,345.6 km", "Hestøy ﬁ 白菜", "it's  IT'S\r\n\tok"]


@pytest.mark.parametrize("name", ["smollm", "gpt2", "modernbert", "dream", "prepend"])
def test_tokens_are_those_of_tokenizer_json(name):
    prompts = builder(name)
    published = tokenizers.Tokenizer.from_file(str(prompts.spec.folder / "tokenizer.json"))
    for text in SAMPLES:
        expected = published.encode(text, add_special_tokens=False).ids
        assert list(prompts.tokenizer.encode(text, dummy_prefix=True)) == expected


def test_smollm2_splits_digits_before_spaces():
    assert builder("smollm").tokenizer.encode("x =  5") == (104, 446, 256, 37)


@pytest.mark.parametrize(("kind", "rules"), [("bpe", "identity"), ("unigram", "nmt_nfkc")])
def test_a_folder_with_only_tokenizer_model_gives_sentencepieces_tokens(tmp_path, kind, rules):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["assignment"].splitlines()),
        model_writer=model,
        vocab_size=450,
        model_type=kind,
        byte_fallback=True,
        normalization_rule_name=rules,
        remove_extra_whitespaces=rules != "identity",
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = Tokenizer(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for text in [*SAMPLES, "an assignment statement"]:
        assert list(ours.encode(text, dummy_prefix=True)) == reference.encode(text)
    assert (ours.start_tokens, ours.stop_tokens) == ((reference.bos_id(),), {reference.eos_id()})


def text_of(prompts, layout, tokens):
    answer = Answer(Request(layout, Sampling(max_tokens=len(tokens))), prompts.tokenizer)
    for token in tokens:
        answer.push(token)
    return answer.pending.text


@pytest.mark.parametrize("name", ["first", "always", "prepend", "dream"])
@pytest.mark.parametrize("before_answer", [" ", ""])
def test_an_answer_sent_back_as_history_gives_the_same_tokens(tmp_path, name, before_answer):
    spec = builder(name).spec
    folder = shutil.copytree(spec.folder, tmp_path / "model", copy_function=shutil.copyfile)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}" + before_answer + "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    prompts = PromptBuilder(replace(spec, folder=folder))
    question, generated = Message("user", "Which?"), prompts.tokenizer.encode(" the one")
    first = prompts.chat([question])
    text = text_of(prompts, first, generated)
    assert before_answer + text == " the one"
    second = prompts.chat([question, Message("assistant", text), question])
    assert second.tokens[: len(first) + len(generated)] == [*first.tokens, *generated]

    continued = prompts.chat([question, Message("assistant", "a")], continue_final_message=True)
    for layout in (continued, prompts.completion("a")):
        assert text_of(prompts, layout, generated) == " the one"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "Hi!\n"),
        ("\n<|im_start|>user", "Hi!"),
        ("\nuser", "Hi!"),
        ("<|im_start|>system", None),
        ("start", None),
    ],
)
def test_a_stop_string_may_name_a_token_that_is_skipped(stop, expected):
    tokenizer = builder("smollm").tokenizer
    stream = TextStream(tokenizer, stop=[stop])
    tokens = tokenizer.backend.encode("Hi!\n<|im_start|>user<|im_start|>").ids
    text = "".join(map(stream.push, tokens)) + stream.finish()
    assert (text, stream.stopped) == (expected or "Hi!\nuser", expected is not None)
