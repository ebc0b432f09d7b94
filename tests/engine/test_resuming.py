"""Whatever its fields, an interrupted request gives what it would have given."""

import random
from dataclasses import replace

import pytest

from affix.actors.replica.protocol import GenerateCommand, decode_command, encode_command
from affix.cluster.routing.backend import ResumeState
from affix.engine import Denoising, Layout, Request, Reuse, Sampling
from affix.engine.decoding.grammar import json_grammar
from affix.engine.requests.outputs import OutputBuffer
from affix.engine.requests.validation import prepare
from support.engines import assert_idle, empty_engine, packed, primed, span, text

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 4}, "minItems": 3}
ANY_MODEL = {
    "temperature": [0.7, 1.3],
    "top_p": [0.8],
    "top_k": [20],
    "min_p": [0.05],
    "logit_bias": [{101: 3.0, 32: 2.0}, {256: 4.0}],
    "stop": [("e", "zz"), ("<|endoftext|>e",), ("ee ",)],
    "stop_token_ids": [(32,)],
    "ignore_eos": [True],
    "skip_special_tokens": [False],
}
CAUSAL = {
    "presence_penalty": [0.8],
    "frequency_penalty": [-0.3, 0.6],
    "repetition_penalty": [1.3],
    "logprobs": [0, 3],
    "prompt_logprobs": [1],
    "grammar": [json_grammar(SCHEMA)],
}
REUSE = {
    "cache": [False, True, True],
    "salt": ["mine"],
    "anchor_ratio": [0.1, 0.3, 0.3, 1],
    "anchor_selector": ["deviation", "first", "random"],
}
DENOISING = {
    "block_length": [4, 8],
    "confidence_threshold": [0.02],
    "steps_per_block": [2],
    "cache": ["prefix", "none"],
}


def drawn(seed, diffusion):
    draw = random.Random(seed)

    def some(fields, chance=0.4):
        return {name: draw.choice(of) for name, of in fields.items() if draw.random() < chance}

    parts = [text(seed, 21), span(1, 40), span(2, 23), text(seed + 1, 7)]
    parts += [] if diffusion else [primed(3, 30, text(4, 20))]
    layout = Layout(packed(*draw.sample(parts, draw.randint(1, len(parts)))))
    fields = some(ANY_MODEL | ({} if diffusion else CAUSAL))
    reuse = some(REUSE | ({} if diffusion else {"anchor_depth": [0.5]}), 0.7)
    return Request(
        layout,
        Sampling(max_tokens=draw.randint(12, 36), seed=seed, **fields),
        Reuse(**reuse),
        Denoising(**some(DENOISING, 0.6) if diffusion else {}),
        choice=draw.randrange(3),
    )


def preempted(family, request, after):
    engine, outputs = empty_engine(family), []
    engine.add(request)
    while engine.busy and sum(len(output.tokens) for output in outputs) < after:
        outputs += engine.step()
    for sequence in list(engine._scheduler._running):
        engine._scheduler._preempt(sequence)
    if after % 2:
        engine.clear()
    while engine.busy:
        outputs += engine.step()
    assert_idle(engine)
    return outputs


def moved(family, request, after):
    engine, outputs = empty_engine(family), []
    progress = ResumeState([prepare(request, engine.info)])
    engine.add_all(progress.remaining())
    while engine.busy and sum(len(output.tokens) for output in outputs) < after:
        outputs += progress.record(engine.step())
    engine.cancel(request.id)
    engine.clear()
    engine.add_all(decode_command(encode_command(GenerateCommand(progress.remaining()))).requests)
    while engine.busy:
        outputs += progress.record(engine.step())
    assert progress.finished
    return outputs


def scores(logprobs):
    return [value for each in logprobs or () for value in (each.token, each.logprob)]


@pytest.mark.parametrize("interrupted", [preempted, moved])
@pytest.mark.parametrize(("family", "cases"), [("llama", 60), ("llada", 12), ("dream", 12)])
def test_any_request_resumes_exactly_from_any_token(family, cases, interrupted):
    midway = 0
    for seed in range(cases):
        request = drawn(seed, diffusion=family != "llama")
        expected = empty_engine(family).generate(request)
        after = random.Random(seed).randint(1, max(1, len(expected.tokens) - 1))
        midway += after < len(expected.tokens)
        whole = OutputBuffer()
        whole.put(outputs := interrupted(family, replace(request), after))
        [got] = whole.take()
        assert sum(output.report is not None for output in outputs) == 1, seed
        for name in ("tokens", "text", "finish_reason", "error"):
            assert getattr(got, name) == getattr(expected, name), (seed, name)
        assert got.report.anchors == expected.report.anchors, seed
        for name in ("logprobs", "prompt_logprobs"):
            wanted = pytest.approx(scores(getattr(expected, name)), abs=1e-3)
            assert scores(getattr(got, name)) == wanted, (seed, name)
    assert midway > 0.7 * cases
