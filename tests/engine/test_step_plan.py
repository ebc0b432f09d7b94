"""The scheduler and the executor share nothing but plain data."""

import gc
import io
import pickle
import sys
from dataclasses import replace
from types import FunctionType, ModuleType

import pytest
import torch

from affix.engine import Denoising, Reuse
from affix.engine.decoding.grammar import json_grammar
from affix.engine.execution.plan import Readout
from support.engines import assert_idle, empty_engine, new_engine, request, span, text
from support.kernels import threads

A, B = span(1, 62), span(2, 30)
SELECTORS = ["attention", "deviation", "first", "random"]


class PlainData(pickle.Unpickler):
    """Refuses tensors, functions and every class of ours but the plan's own."""

    def find_class(self, module, name):
        ours = ("affix.engine.execution.plan", "affix.engine.attention.interface")
        assert module in ours or module.startswith("numpy") or name == "Logprob", (module, name)
        return super().find_class(module, name)


def over_the_wire(message):
    return PlainData(io.BytesIO(pickle.dumps(message))).load()


def varied_requests(family):
    requests = [
        request(text(0, 20), A, B, text(n, 9), max_tokens=12, temperature=n % 2, reuse=reuse)
        for n, selector in enumerate(SELECTORS)
        for reuse in [Reuse(anchor_ratio=0.2, anchor_selector=selector)]
    ]
    requests.append(request(B, text(5, 7), max_tokens=40, logit_bias={66: 3}))
    if family == "dream":
        return [replace(each, denoising=Denoising(block_length=8)) for each in requests]
    return [
        *requests,
        request(text(6, 70), logprobs=2, prompt_logprobs=2),
        request(text(7, 9), max_tokens=40, repetition_penalty=1.3, frequency_penalty=0.5),
        request(text(8, 9), temperature=1, top_p=0.9, grammar=json_grammar({"enum": ["ab", "c"]})),
    ]


@pytest.mark.parametrize("family", ["llama", "dream"])
def test_plans_sent_to_another_executor_give_the_same_outputs(family, monkeypatch):
    direct, planner, worker = (new_engine(family, pages=24, token_budget=24) for _ in range(3))
    readouts = set()

    def execute_elsewhere(plan):
        readouts.update(type(readout) for chunk in plan.chunks for readout in chunk.readouts)
        return over_the_wire(worker._executor.execute(over_the_wire(plan)))

    monkeypatch.setattr(planner._executor, "execute", execute_elsewhere)
    planner._executor.pool.kv.fill_(torch.nan)
    requests = varied_requests(family)
    assert planner.generate_all(requests) == direct.generate_all(requests)
    assert torch.equal(
        planner.logits(requests[0], text(9, 5)), direct.logits(requests[0], text(9, 5))
    )
    assert planner._executor.pool.kv.isnan().all()
    assert_idle(planner)
    other_mode = {"Propose"} if family == "llama" else {"Sample", "Score"}
    assert {kind.__name__ for kind in set(Readout.__args__) - readouts} == {*other_mode, "Denoise"}


def test_recorded_plans_replay_by_themselves(monkeypatch):
    engine, recorded = new_engine(token_budget=24), []
    execute = engine._executor.execute

    def record(plan):
        recorded.append((plan, execute(plan)))
        return recorded[-1][1]

    monkeypatch.setattr(engine._executor, "execute", record)
    engine.generate_all(varied_requests("llama"))
    later = new_engine()._executor
    for plan, result in recorded:
        assert pickle.dumps(later.execute(plan).readings) == pickle.dumps(result.readings)


@pytest.mark.parametrize("family", ["llama", "dream"])
def test_no_tensor_can_be_reached_from_the_scheduler(family):
    engine = new_engine(family, token_budget=24)
    engine.add_all(varied_requests(family))
    for _ in range(12):
        engine.step()
    assert engine.stats().running
    # The tokenizer is transformers', and refers to much of that library.
    seen, unvisited = {id(engine.prompts.tokenizer)}, [engine._scheduler]
    while unvisited:
        holder = unvisited.pop()
        assert not isinstance(holder, torch.Tensor)
        if id(holder) not in seen and not isinstance(holder, type | ModuleType | FunctionType):
            seen.add(id(holder))
            unvisited += gc.get_referents(holder)
    assert len(seen) > 500


def lines_to_decode(context, steps, **sampling):
    """The lines of Python that run while a request with that much context generates."""
    engine = empty_engine(eviction="lru", speculative_tokens=0)
    spans = span(1, context // 2), text(0, context // 2)
    [request_id] = engine.add_all([request(*spans, max_tokens=steps + 2, **sampling)])
    while not engine.step():
        pass
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        for _ in range(steps):
            engine.step()
            engine.stats()
    finally:
        sys.settrace(tracer)
    engine.cancel(request_id)
    return lines


@pytest.mark.parametrize("penalties", [{}, {"repetition_penalty": 1.2, "presence_penalty": 1}])
def test_a_decode_step_runs_no_more_python_in_a_longer_context(penalties):
    # With more threads, a long context is also cut into a piece for each.
    with threads(1):
        short, long = (lines_to_decode(size, 48, **penalties) for size in (128, 3968))
    assert long <= 1.01 * short
