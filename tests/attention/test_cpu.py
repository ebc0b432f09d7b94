from dataclasses import replace

import numpy as np
import pytest
import torch

from affix.engine.attention.cpu import backend as cpu_native
from affix.engine.attention.cpu import portable as cpu_torch
from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.cpu.jobs import plan_jobs
from affix.engine.attention.interface import KVRun, Read
from support.dense_attention import random_case
from support.kernels import PATHS, threads, use_path

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=PATHS)
def backend(request, monkeypatch):
    use_path(request.param, monkeypatch)
    return CpuAttention()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_layouts(backend, dtype):
    for seed in range(30 if dtype == torch.float32 else 10):
        random_case(seed, dtype=dtype).check(backend)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("requests", [1, 2, 16])
def test_decoding_over_long_shared_spans(backend, dtype, requests):
    for seed in range(6 if requests < 16 else 2):
        random_case(seed, dtype=dtype, requests=requests, rows=1, longest_span=500).check(backend)


@pytest.mark.parametrize("pool", [None, torch.int8, torch.uint8], ids=str)
def test_each_run_is_corrected_for_how_far_it_moved(backend, pool):
    for seed in range(16):
        shape = {"rows": seed % 2 or None, "requests": 3, "longest_span": 300 if seed % 3 else 40}
        case = random_case(seed, head_dim=64 if pool else None, **shape)
        case = case.with_sinks() if seed % 4 == 3 else case
        (case.quantized(pool) if pool else case).corrected().check(backend)


def test_a_sink_counts_once_and_a_latent_is_its_own_value(backend):
    for seed in range(4):
        case = random_case(seed, rows=seed % 2 or None, requests=3, longest_span=100).with_sinks()
        replace(case, values=case.keys).check(backend)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_prefill_of_many_blocks(backend, causal, window, dtype):
    shape = {"heads": (4, 2), "head_dim": 16, "requests": 1, "rows": 300, "longest_span": 200}
    random_case(3, dtype=dtype, causal=causal, window=window, **shape).check(backend)


@pytest.mark.parametrize(("heads", "head_dim"), [((71, 1), 64), ((2, 1), 10), ((8, 2), 96)])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_unusual_shapes(backend, heads, head_dim, dtype):
    for rows in (1, 7):
        shape = {"heads": heads, "head_dim": head_dim, "rows": rows, "requests": 2}
        random_case(rows, dtype=dtype, **shape).check(backend)


def test_scores_far_apart_neither_overflow_nor_vanish(backend):
    for rows in (1, 20):
        case = random_case(5, rows=rows, encoding="learned", head_dim=32)
        whole = replace(case, queries=(case.queries * 100).round(), keys=case.keys.round())
        output = backend.plan(case.reads, case.positions).attend(
            whole.queries, whole.keys, whole.values, case.kind
        )
        torch.testing.assert_close(output.double(), whole.expected(), atol=1e-3, rtol=0)


def test_keys_split_among_threads(monkeypatch):
    use_path("native", monkeypatch)
    with threads(5):
        for seed in range(4):
            case = random_case(seed, requests=1, rows=1 + 9 * (seed % 2), longest_span=900)
            assert torch.equal(case.check(CpuAttention()), case.check(CpuAttention()))


def test_with_a_matrix_unit_prefill_multiplies_in_bfloat16(monkeypatch):
    monkeypatch.setattr(cpu_native, "has_matrix_unit", lambda dtype: True)
    monkeypatch.setattr(cpu_torch, "multiplies_natively", lambda dtype: True)
    for seed, rows in enumerate([1, 5, 150]):
        random_case(seed, dtype=torch.bfloat16, rows=rows, requests=2).check(CpuAttention())


def test_requests_read_a_shared_span_in_one_job():
    def read(own_slot, order):
        spans = [KVRun(100 * span, 100, 100 * at, 100 * at) for at, span in enumerate(order)]
        return Read(1, [*spans, KVRun(own_slot, 40, 200)])

    jobs = plan_jobs([read(200, (0, 1)), read(300, (1, 0)), read(400, (0, 1))], 64, few_rows=8)
    readers = {job[0].runs[0].slot: [reader.row for reader in job] for job in jobs}
    assert readers == {0: [0, 1, 2], 100: [0, 1, 2], 200: [0], 300: [1], 400: [2]}


def test_a_run_beyond_the_pool_is_refused(monkeypatch):
    use_path("native", monkeypatch)
    case = random_case(0, requests=1, rows=1)
    plan = CpuAttention().plan([Read(1, [KVRun(case.keys.shape[1] - 1, 2, 0)])], np.array([1]))
    with pytest.raises(IndexError, match="reaches slot"):
        plan.attend(case.queries, case.keys, case.values, case.kind)
