"""Drafts change how many steps an answer takes, and nothing else."""

from dataclasses import replace

import pytest

from affix.engine import Layout, Request, Reuse, Sampling
from affix.engine.decoding.grammar import json_grammar
from affix.engine.decoding.speculation import Drafter
from affix.engine.requests.request import Resume
from support.engines import assert_idle, count_rows, empty_engine, new_engine, request, span, text

PROMPT = text(1, 21), span(2, 30), text(3, 4)
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 5, "maxItems": 5}


def plain(asked, family="llama", **options):
    return empty_engine(family, speculative_tokens=0, **options).generate(asked)


def predicting(asked, tokens):
    return replace(asked, sampling=replace(asked.sampling, prediction=tuple(tokens)))


def edited(tokens):
    """With a token changed, two left out and two put in."""
    return [*tokens[:7], 5, *tokens[8:20], *tokens[22:35], 6, 7, *tokens[35:]]


def assert_same(ours, expected):
    assert (ours.tokens, ours.text) == (expected.tokens, expected.text)
    assert ours.finish_reason == expected.finish_reason
    for own, other in zip(ours.logprobs, expected.logprobs, strict=True):
        assert own.logprob == pytest.approx(other.logprob, abs=1e-3)
        assert [token for token, _ in own.top] == [token for token, _ in other.top]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.0, "logprobs": 2},
        {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "logit_bias": {65: 3.0}},
        {"temperature": 0.5, "frequency_penalty": 1.0, "presence_penalty": 0.5},
        {"repetition_penalty": 1.5},
        {"temperature": 1.0, "grammar": SCHEMA, "ignore_eos": False},
        {"reuse": Reuse(anchor_ratio=0.2)},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_the_answer_is_the_same_whatever_was_predicted(family, sampling):
    if "grammar" in sampling:
        sampling = sampling | {"grammar": json_grammar(SCHEMA)}
    asked, engine = request(*PROMPT, max_tokens=60, **sampling), empty_engine(family)
    expected = plain(asked, family)
    right, wrong, nonsense = (
        engine.generate(predicting(asked, tokens))
        for tokens in (expected.tokens, edited(expected.tokens), [expected.tokens[0], *text(9, 50)])
    )
    for output in (right, wrong, nonsense):
        assert_same(output, expected)
    assert right.predicted.accepted > 0.7 * len(expected.tokens) and not right.predicted.rejected
    assert wrong.predicted.accepted and wrong.predicted.rejected
    assert nonsense.predicted.rejected or "grammar" in sampling
    assert_idle(engine)


@pytest.mark.parametrize("ending", ["stop", "stop_token_ids", "max_tokens"])
def test_an_answer_ends_inside_a_draft(ending):
    letters = {"temperature": 3.0, "logit_bias": dict.fromkeys(range(97, 123), 100.0)}
    whole = plain(request(*PROMPT, max_tokens=30, **letters))
    endings = {
        "stop": (whole.text[10:13],),
        "stop_token_ids": (whole.tokens[12],),
        "max_tokens": 13,
    }
    asked = request(*PROMPT, **{"max_tokens": 30, **letters, ending: endings[ending]})
    ours = empty_engine().generate(predicting(asked, whole.tokens))
    assert_same(ours, plain(asked))
    assert 1 < len(ours.tokens) <= 13 and ours.drafts.accepted


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8", "quantization": "int8"}], ids=str)
@pytest.mark.parametrize("length", range(40, 44))
def test_rejected_kv_never_reaches_the_cache(options, length):
    first = request(text(1, 21), max_tokens=length, temperature=1.0)
    answer, engine = plain(first, **options).tokens, empty_engine(**options)
    for at in range(9, 14):
        engine.clear()
        wrong = [5 if index % at == 3 else token for index, token in enumerate(answer)]
        assert engine.generate(predicting(first, wrong)).drafts.rejected
        later = request(text(1, 21) + tuple(answer) + text(2, 3), logprobs=0)
        ours = engine.generate(later)
        assert ours.report.prefix_tokens == (21 + length - 1) // 16 * 16
        cold = engine.generate(replace(later, reuse=Reuse(cache=False)))
        assert ours.logprobs[0].logprob == pytest.approx(cold.logprobs[0].logprob, abs=0.02)
        assert ours.tokens == cold.tokens


def test_a_moved_request_goes_on_as_it_would_have():
    asked = request(*PROMPT, max_tokens=40, temperature=1.0, frequency_penalty=0.5)
    expected = plain(asked).tokens
    moved = replace(predicting(asked, expected), resume=Resume(tuple(expected[:11])))
    output = empty_engine().generate(moved)
    assert output.tokens == expected[11:] and output.predicted.accepted > 20


def test_drafts_survive_a_pool_that_is_too_small_for_everyone():
    requests = [request(text(seed, 20), max_tokens=60, temperature=1.0) for seed in range(4)]
    expected = [plain(asked).tokens for asked in requests]
    with new_engine(pages=12) as engine:
        outputs = engine.generate_all(list(map(predicting, requests, expected)))
        counters = engine.stats().counters
        assert_idle(engine)
    assert [output.tokens for output in outputs] == expected
    assert counters.preemptions and counters.accepted_tokens == counters.drafted_tokens > 0


def test_drafts_keep_to_their_limit_and_shorten_as_the_batch_grows(monkeypatch):
    asked = request(text(1, 20), max_tokens=40, temperature=1.0)
    asked = predicting(asked, plain(asked).tokens)
    engine = new_engine(speculative_tokens=5)
    rows, longest = count_rows(engine, monkeypatch), []
    for batch in (1, 32):
        rows.clear()
        outputs = engine.generate_all([replace(asked, id=str(n)) for n in range(batch)])
        longest.append(max(output.drafts.accepted for output in outputs))
        assert batch > 1 or max(rows[1:]) == 6
    assert longest[0] > 30 and longest[1] < 10


def drafts_of(prompt, answer, least_chance=0.25):
    so_far, drafts = [], []
    drafter = Drafter(Request(Layout.of_tokens(prompt), Sampling()), so_far, len(answer))
    for token in answer:
        so_far.append(token)
        drafts.append(drafter.draft(8, least_chance).tokens)
    return drafts


def test_a_quotation_is_drafted_from_the_prompt_and_a_loop_from_the_answer():
    quoted = drafts_of(list(range(100)), [7, 300, *range(40, 60)])
    assert quoted[:3] == [[], [], []] and quoted[-1] == list(range(60, 68))
    assert drafts_of([9], [1, 2, 3] * 8)[-1] == [1, 2, 3, 1, 2, 3, 1, 2]


def test_drafts_stop_while_guesses_keep_failing():
    answer = [token for start in range(0, 400, 10) for token in range(start, start + 3)]
    drafts = drafts_of(list(range(500)), answer)
    assert drafts[2] == [3] and not any(drafts[32::3])
