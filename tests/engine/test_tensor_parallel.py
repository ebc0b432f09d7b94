"""Engines whose ranks are processes, against engines with one."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from affix.engine import Denoising, Reuse
from affix.engine.async_engine import AsyncEngine
from affix.engine.errors import ModelError
from affix.engine.parallel import worker_group
from affix.engine.parallel.worker_group import ChildProcesses
from affix.kvstore import LocalStore
from support.engines import assert_idle, empty_engine, new_engine, request, span, text
from support.kernels import threads
from support.waiting import wait_for

PARTS = (text(1, 20), span(2, 50), text(3, 3), span(4, 23), text(5, 9))
REUSES = [
    Reuse(),
    Reuse(anchor_ratio=0.2),
    Reuse(anchor_ratio=0.2, anchor_selector="deviation"),
    Reuse(anchor_ratio=0.3, anchor_depth=0.67),
]


@pytest.fixture(autouse=True)
def one_thread():
    with threads(1):
        yield


def divided(family, size=2, **options):
    """The engine, and the processes of its other ranks."""
    before = set(psutil.Process().children())
    engine = new_engine(family, device="cpu", tensor_parallel_size=size, **options)
    return engine, list(set(psutil.Process().children()) - before)


def results(engine, requests):
    return [(each.tokens, each.report.anchors) for each in engine.generate_all(requests)]


def test_two_ranks_give_one_ranks_tokens_anchors_and_drafts():
    requests = [request(*PARTS, reuse=reuse, max_tokens=12) for reuse in REUSES]
    requests.append(request(text(6, 40), temperature=1.0, max_tokens=12))
    alone = empty_engine("qwen3_moe")
    answer = alone.generate(requests[0]).tokens
    engine, ranks = divided("qwen3_moe", token_budget=48)
    with engine:
        assert results(engine, requests) == results(alone, requests)
        predicted = engine.generate(request(*PARTS, max_tokens=12, prediction=tuple(answer)))
        assert predicted.tokens == answer and predicted.drafts.accepted
        logits = engine.logits(requests[0], answer)
        torch.testing.assert_close(logits, alone.logits(requests[0], answer), atol=1e-3, rtol=0)
        assert_idle(engine)
        sockets = [each for rank in (psutil.Process(), *ranks) for each in rank.net_connections()]
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
    assert len(ranks) == 1 and not ranks[0].is_running()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["dream", "llada2_moe"])
def test_diffusion(family):
    asked = [request(*PARTS, reuse=reuse, max_tokens=40) for reuse in REUSES[:3]]
    requests = [replace(each, denoising=Denoising(steps_per_block=4)) for each in asked]
    with divided(family)[0] as engine:
        assert results(engine, requests) == results(empty_engine(family), requests)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_dtype", "sizes"), [("auto", (4, 1, 2)), ("int8", (1, 2)), ("int4", (2, 1))]
)
def test_stored_kv_loads_under_any_size(kv_dtype, sizes):
    """Four ranks have two KV heads between them."""
    asked, seen = request(*PARTS), []
    with closing(LocalStore(host_bytes=8 << 20)) as store:
        for size in sizes:
            options = {"store": store, "always_load": True, "kv_dtype": kv_dtype}
            with divided("qwen3", size, **options)[0] as engine:
                output = engine.generate(asked)
            sources = {use.source for use in output.report.spans}
            seen.append((output.tokens, sources, output.report.prefix_tokens))
    tokens = empty_engine("qwen3", kv_dtype=kv_dtype).generate(asked).tokens
    assert seen == [(tokens, {"computed"}, 0), *[(tokens, {"host"}, 16)] * (len(sizes) - 1)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
@pytest.mark.parametrize("busy", [True, False], ids=["in a request", "idle"])
def test_a_lost_rank_ends_the_engine_and_is_not_left_behind(fault, busy, monkeypatch):
    engine, [rank] = divided("llama")
    monkeypatch.setattr(worker_group, "MOST_MISSED_BEATS", 4)
    if busy:
        stream = engine.stream(request(text(1, 9), max_tokens=500))
        next(stream)
        os.kill(rank.pid, fault)
        with pytest.raises(worker_group.RankLostError):
            list(stream)
        engine.close()
    else:
        loop = AsyncEngine(engine)
        os.kill(rank.pid, fault)
        wait_for(lambda: not loop.alive)
        with pytest.raises(RuntimeError, match="rank 1"):
            loop.check_health()
    wait_for(lambda: not rank.is_running())


def test_a_rank_that_never_starts_is_reported(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(ModelError, match="rank 1 ended with status 1"):
        divided("llama", launcher=ChildProcesses())
