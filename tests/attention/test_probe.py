import numpy as np
import pytest
import torch

from affix.engine.attention import probe
from affix.engine.attention.interface import KVRun, Read
from support.dense_attention import TOLERANCE, dense_weights, random_case
from support.kernels import PATHS, use_path


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_span_token_draws_what_dense_attention_gives_it(path, dtype, monkeypatch):
    use_path(path, monkeypatch)
    monkeypatch.setattr(probe, "MAX_SCORES", 20_000)  # Several turns of rows.
    # The last is the first again. Under a window, some rows see no span key.
    runs = [KVRun(3, 130, 0), KVRun(140, 7, 130, shift=128), KVRun(3, 130, 150, shift=150)]
    for seed in range(16):
        rows = [1, 5, 16, 230][seed % 4]
        case = random_case(seed, dtype=dtype, requests=1, rows=rows)
        generator = torch.Generator().manual_seed(seed)
        keys = torch.randn(len(case.keys), 150, case.keys.shape[2], generator=generator).to(dtype)
        at = np.arange(rows) + (280 if case.kind.causal else 135)

        drawn = 0
        for chunk in (slice(0, rows // 3), slice(rows // 3, rows))[rows < 3 :]:
            measured = probe.Probe(runs, at[chunk], torch.device("cpu"))
            measured.observe(case.queries[chunk], keys, case.kind)
            drawn += measured.weights

        [(weights, _)] = dense_weights(case.queries, keys, [Read(rows, runs)], at, case.kind)
        expected, tolerance = weights.nan_to_num().sum((0, 1)), TOLERANCE[dtype]
        torch.testing.assert_close(drawn.double(), expected, atol=tolerance, rtol=tolerance)
