"""Sampling options, against transformers' processors and plain arithmetic."""

import json

import jsonschema
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.generation import logits_process

from affix.engine import RequestError, sizing
from affix.engine.decoding.grammar import json_grammar
from affix.engine.decoding.sequence import keyed_uniform
from affix.engine.execution.plan import Distribution, Offsets, Penalties, Sample
from affix.engine.execution.sampler import choose, sample
from support.dense_reuse import dense_model
from support.engines import empty_engine, new_engine, request, span, text
from support.tiny_models import tiny_model

PROMPT = text(0, 37)


def reference_logits(tokens):
    return dense_model(tiny_model("llama"))(torch.tensor([tokens])).logits[0]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 7},
        {"top_p": 0.5},
        {"top_p": 0.999},
        {"min_p": 0.1},
        {"top_k": 20, "top_p": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(settings):
    logits = 2 * torch.randn(1, 1000, generator=torch.Generator().manual_seed(0))
    filtered = logits / 0.8
    for name, warper in [("top_k", "TopK"), ("top_p", "TopP"), ("min_p", "MinP")]:
        if name in settings:
            filtered = getattr(logits_process, f"{warper}LogitsWarper")(settings[name])(
                None, filtered
            )
    expected, draws = filtered.softmax(-1)[0], 2000
    grid = [(index + 0.5) / draws for index in range(draws)]
    tokens = choose(
        logits.repeat(draws, 1), [Distribution(temperature=0.8, **settings)] * draws, grid
    )
    assert expected[tokens].min() > 0
    torch.testing.assert_close(tokens.bincount(minlength=1000) / draws, expected, atol=1e-3, rtol=0)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


def test_a_mixed_batch_takes_a_fixed_number_of_operations_and_each_row_is_as_if_alone():
    def draw(row):
        filters = [(), (0.7, 0, 0.9), (1 + row / 9, 5 + row, 0.9, 0.01), (1.0, 600)][row % 4]
        tokens = np.arange(row, 1000, 7)
        penalties = Penalties(1.2, tokens, 0.1, 0.2, tokens[:9], np.arange(9))
        bias, mask = Offsets(tokens[:3], np.ones(3, np.float32)), bytes([0x55 + row] * 120)
        own = [each if row % 3 else None for each in (bias, penalties, mask, row)]
        return Sample(np.zeros(1), Distribution(*filters), keyed_uniform(0, 0, row), *own)

    logits, counts = 5 * torch.randn(16, 1000, generator=torch.Generator().manual_seed(0)), []
    for rows in (4, 16):
        with Operations() as operations:
            together = sample(logits[:rows].clone(), [*map(draw, range(rows))])
        counts.append(operations.count)
    assert counts[0] == counts[1]
    assert together == [sample(logits[[row]], [draw(row)])[0] for row in range(16)]


def test_keyed_draws_are_uniform():
    draws = torch.tensor([keyed_uniform(7, 0, position) for position in range(4000)])
    assert draws.histc(4, 0, 1).min() > 900


def test_the_seed_decides_the_output():
    requests = [request(PROMPT, temperature=2, seed=seed) for seed in (5, 5, 6)]
    one, again, other = empty_engine().generate_all(requests)
    assert one.tokens == again.tokens != other.tokens


def test_penalties_and_bias_follow_their_definitions():
    tokens = list(PROMPT)
    for _ in range(30):
        logits = reference_logits(tokens)[-1:]
        logits = logits_process.RepetitionPenaltyLogitsProcessor(1.1)(
            torch.tensor([tokens]), logits
        )
        counts = torch.tensor(tokens[len(PROMPT) :], dtype=torch.long).bincount(minlength=259)
        logits = logits[0] - 0.3 * counts + 0.5 * (counts > 0)
        logits[66] += 4
        tokens.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": -0.5}
    asked = request(PROMPT, max_tokens=30, logit_bias={66: 4}, **penalties)
    assert empty_engine().generate(asked).tokens == tokens[len(PROMPT) :]


def test_logprobs_are_the_models_own_and_prompt_logprobs_bypass_the_cache():
    engine = empty_engine(token_budget=32)
    parts = PROMPT, span(1, 20), text(2, 3)
    engine.generate(request(*parts))
    asked = request(*parts, temperature=0.5, logit_bias={66: 3}, logprobs=3, prompt_logprobs=3)
    output = engine.generate(asked)
    tokens = asked.layout.tokens + output.tokens
    expected = reference_logits(tokens).log_softmax(-1)
    scored = output.prompt_logprobs + output.logprobs
    assert [entry.token for entry in scored] == tokens[1:]
    for entry, row in zip(scored, expected, strict=False):
        assert entry.logprob == pytest.approx(float(row[entry.token]), abs=1e-3)
        assert [token for token, _ in entry.top] == row.topk(3).indices.tolist()
    assert output.report.cached_tokens == 0

    only_scores = engine.generate(request(PROMPT, max_tokens=0, prompt_logprobs=0))
    assert (only_scores.tokens, len(only_scores.prompt_logprobs)) == ([], len(PROMPT) - 1)


def test_output_ends_at_a_stop_string_or_the_end_token():
    engine, letters = empty_engine(), dict.fromkeys(range(97, 123), 30)
    whole = engine.generate(request(PROMPT, max_tokens=20, logit_bias=letters))
    stop = whole.text[8:11]
    cut = engine.generate(request(PROMPT, max_tokens=20, logit_bias=letters, stop=(stop,)))
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert whole.finish_reason == "length"
    ended = engine.generate(request(PROMPT, logit_bias={258: 100}, ignore_eos=False))
    assert (ended.tokens, ended.text, ended.finish_reason) == ([258], "", "stop")


def test_without_max_tokens_output_runs_to_the_end_of_the_context():
    engine = empty_engine(max_model_len=50)
    assert len(engine.generate(request(PROMPT, max_tokens=None)).tokens) == 13


def test_a_grammar_makes_a_random_model_write_valid_json():
    schema = {
        "type": "object",
        "properties": {"size": {"enum": ["small", "large"]}, "ripe": {"type": "boolean"}},
        "required": ["size", "ripe"],
        "additionalProperties": False,
    }
    options = {"max_tokens": 200, "temperature": 1, "grammar": json_grammar(schema)}
    for output in empty_engine().generate_all(
        [request(PROMPT, seed=n, **options) for n in range(4)]
    ):
        assert output.finish_reason == "stop"
        jsonschema.validate(json.loads(output.text), schema)
    with pytest.raises(RequestError, match="can't be enforced"):
        json_grammar({"type": "fruit"})


@pytest.mark.parametrize("family", ["llama", "dream"])
def test_logits_taken_a_few_rows_at_a_time_give_the_same_answers(family, monkeypatch):
    scored = {"prompt_logprobs": 2} if family == "llama" else {}
    requests = [
        request(text(seed, 9 + seed), temperature=0.7, **(scored if seed % 2 else {}))
        for seed in range(7)
    ]
    whole = empty_engine(family)
    monkeypatch.setattr(sizing, "CPU_LOGIT_BYTES", 3 * 4 * whole.info.vocab_size)
    in_pieces = new_engine(family)
    for ours, expected in zip(*(e.generate_all(requests) for e in (in_pieces, whole)), strict=True):
        assert ours.tokens == expected.tokens
        logprobs = ([each.logprob for each in o.prompt_logprobs or ()] for o in (ours, expected))
        assert next(logprobs) == pytest.approx(next(logprobs), abs=1e-5)
    asked = requests[0], text(9, 8)
    torch.testing.assert_close(in_pieces.logits(*asked), whole.logits(*asked))
