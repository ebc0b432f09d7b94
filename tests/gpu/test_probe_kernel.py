"""The Triton probe against the weights of dense attention."""

import numpy as np
import pytest
import torch

from support.dense_attention import TOLERANCE, dense_weights, random_case
from support.triton_devices import on_both_devices

# isort: split
from affix.engine.attention.interface import KVRun, Read
from affix.engine.attention.quantized_kv import KEYS, narrowed, widened
from affix.engine.attention.triton import probe


@on_both_devices
@pytest.mark.parametrize(
    ("encoding", "window", "rows", "dtype", "kv_dtype"),
    [
        ("rope", None, 30, torch.float16, torch.float16),
        ("rope", 5, 9, torch.float32, torch.float32),
        ("alibi", 40, 5, torch.float32, torch.float32),
        ("learned", None, 1, torch.float32, torch.int8),
        ("rope", None, 2, torch.float32, torch.uint8),
    ],
)
def test_each_span_token_draws_what_dense_attention_gives_it(
    device, encoding, window, rows, dtype, kv_dtype, monkeypatch
):
    monkeypatch.setattr(probe, "MOST_MASSES", 1000)  # Several turns of rows.
    # The last is the first again. Under a window, some rows see no span key.
    runs = [KVRun(3, 70, 0), KVRun(80, 7, 70, shift=68), KVRun(3, 70, 95, shift=95)]
    case = random_case(
        0, dtype=dtype, device=device, heads=(9, 3), head_dim=32, causal=False, window=window,
        encoding=encoding, requests=1, rows=rows,
    )  # fmt: skip
    keys = torch.randn(2, 3, 90, 32, generator=torch.Generator().manual_seed(0))
    keys, at = narrowed(keys, kv_dtype)[0].to(device), np.arange(rows) + 78

    drawn = probe.TritonProbe(runs, at, keys.device).drawn(case.queries, keys, case.kind)

    keys = widened(keys, KEYS)
    [(weights, _)] = dense_weights(case.queries, keys, [Read(rows, runs)], at, case.kind)
    close = dict.fromkeys(["atol", "rtol"], TOLERANCE[dtype])
    torch.testing.assert_close(drawn.cpu().double(), weights.nan_to_num().sum((0, 1)), **close)
