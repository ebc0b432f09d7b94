"""A position's input has an identity besides its token, and may be given as an embedding."""

from dataclasses import replace

import pytest
import torch

from affix.actors.replica.protocol import GenerateCommand, decode_command, encode_command
from affix.engine import RequestError, Reuse
from affix.engine.requests.layout import InputRange, last_tokens
from affix.engine.requests.validation import prepare
from support.engines import HEAD, empty_engine, new_engine, primed, request, span, text
from support.kernels import use_path
from support.tiny_models import reference_model, tiny_model

OPENING, QUESTION, BLANK = text(1, 37), text(2, 30), (0,) * 50


def picture(seed, start, family="llama"):
    """The embeddings of some text, which must then be read as that text."""
    table = reference_model(tiny_model(family)).get_input_embeddings()
    values = table(torch.tensor(text(seed, len(BLANK)))).detach().numpy()
    return InputRange(start, len(BLANK), b"picture %d" % seed, values.tobytes())


def picture_span(seed, family="llama"):
    plain, inputs = span(seed, len(BLANK)), (picture(seed, len(HEAD), family),)
    return replace(plain, encoding=replace(plain.encoding, tokens=HEAD + BLANK, inputs=inputs))


def with_inputs(asked, *inputs):
    return replace(asked, layout=replace(asked.layout, inputs=inputs))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "path"),
    [("llama", "native"), ("llama", "torch"), ("gpt2", "native"), ("gemma3_text", "native")],
)
def test_equal_placeholders_give_their_own_embeddings_logits(family, path, monkeypatch):
    use_path(path, monkeypatch)
    engine, model = new_engine(family, token_budget=32), reference_model(tiny_model(family))
    for seed, cached in [(3, 0), (4, 32), (3, 112)]:
        asked = with_inputs(request(OPENING, BLANK, QUESTION), picture(seed, 37, family))
        assert engine.generate(asked).report.cached_tokens == cached
        expected = model(torch.tensor([OPENING + text(seed, 50) + QUESTION])).logits[0, -1:]
        assert_close(engine.logits(asked), expected)
    assert engine.generate(request(OPENING, BLANK, QUESTION)).report.cached_tokens == 32


@pytest.mark.parametrize("family", ["llama", "gpt2", "modernbert"])
@pytest.mark.parametrize(
    "reuse",
    [Reuse(anchor_ratio=0), Reuse(anchor_ratio=0.3, anchor_selector="first"), Reuse(cache=False)],
)
def test_a_span_of_embeddings_equals_the_span_of_their_tokens(family, reuse):
    engine = empty_engine(family)
    for seed in (3, 4):
        given, plain = picture_span(seed, family), span(seed, 50)
        sliced = [(OPENING, replace(each, start=9), QUESTION, each) for each in (given, plain)]
        assert_close(*(engine.logits(request(*parts, reuse=reuse)) for parts in sliced))


def test_embeddings_reach_their_own_rows_in_a_batch():
    engine = empty_engine(token_budget=32)
    given = [with_inputs(request(OPENING, BLANK), picture(seed, 37)) for seed in (3, 4)]
    plain = [request(OPENING, text(seed, 50)) for seed in (3, 4)]
    tokens = [output.tokens for output in engine.generate_all([*given, *plain])]
    assert tokens[:2] == tokens[2:]


@pytest.mark.parametrize("ratio", [0, 0.3])
def test_an_identity_keeps_all_that_it_covers_apart_and_shares_what_is_before(ratio):
    engine, document = empty_engine(), primed(5, 43, text(6, 20))

    def ask(identity, start):
        asked = request(OPENING, document, text(2, 70), reuse=Reuse(anchor_ratio=ratio))
        inputs = [InputRange(start, 1000, identity)] if identity else []
        return engine.generate(with_inputs(asked, *inputs)).report

    assert [ask(identity, 0).cached_tokens for identity in (b"", b"one", b"two")] == [0, 0, 0]
    assert sum(entry.tokens == 20 for entry in engine.resident().values()) == 3
    assert ask(b"one", 0).cached_tokens == ask(b"", 0).cached_tokens > 128
    late = ask(b"one", 120)
    assert late.spans[0].source == "device"
    assert 48 <= late.prefix_tokens <= 37 + 40


def test_a_shortened_prompt_keeps_its_embeddings():
    engine = empty_engine()
    given = with_inputs(request(OPENING, BLANK, QUESTION), picture(3, 37))
    both = given, request(OPENING, text(3, 50), QUESTION)
    assert_close(*(engine.logits(replace(r, layout=last_tokens(r.layout, 60))) for r in both))


def test_inputs_cross_the_link_to_a_replica():
    engine = empty_engine()
    given = with_inputs(request(OPENING, BLANK, picture_span(4), QUESTION), picture(3, 37))
    [arrived] = decode_command(
        encode_command(GenerateCommand([prepare(given, engine.info)]))
    ).requests
    plain = request(OPENING, text(3, 50), span(4, 50), QUESTION)
    assert_close(engine.logits(arrived), engine.logits(plain))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (InputRange(0, 4, b""), "needs an identity"),
        (InputRange(0, 4, b"a", bytes(12)), "must be float32"),
        (InputRange(110, 50, b"a", bytes(12)), "reach beyond"),
        (InputRange(40, 1000, b"a"), "go in its encoding"),
    ],
)
def test_bad_inputs_are_refused(given, cause):
    with pytest.raises(RequestError, match=cause):
        empty_engine().generate(with_inputs(request(OPENING, span(3, 50), QUESTION), given))
