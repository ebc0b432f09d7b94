"""`affix bench gpu` at toy shapes."""

import argparse
import json
import subprocess
import sys

import pytest
import torch

from support.triton_devices import on_both_devices

# isort: split
from affix.bench.gpu import cli as gpu
from affix.engine.attention.triton import backend as triton_backend

# As on a bare GPU image.
WITHOUT_RAY = (
    "import sys; missing = ['ray', 'fastapi', 'redis', 'cachetools', 'chardet'];"
    "sys.modules.update(dict.fromkeys(missing));"
    "from affix.bench.cli import main; sys.exit(main())"
)


def arguments(*words):
    parser = argparse.ArgumentParser()
    gpu.add_arguments(parser)
    return parser.parse_args(map(str, words))


@pytest.mark.slow
@on_both_devices
def test_it_checks_and_then_times_without_ray(device, tmp_path):
    options = ["--toy", "--shape", "llama-2-7b", "--shape", "dream-7b", "--json", "out.json"]
    command = [sys.executable, "-c", WITHOUT_RAY, "gpu", *options, "--minutes=99"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["passed"] for row in results["checks"]] == [True] * 26
    assert [row["passed"] and row["next_token_ms"] > 0 for row in results["features"]] == [True] * 7
    assert [row["ratio"] > 0 for row in results["kernel"]] == [True] * 7
    assert [row["case"] for row in results["engine"]] == [
        "first token, 16 from device",
        "first token, 16 from host",
        "first token, 10% anchors",
        "2 tokens, batch 1",
    ]
    assert all(row["int4_us"] > 0 for row in results["products"])
    rates = {row["case"]: row["tokens_a_second"] for row in results["decoding"]}
    assert min(rates.values()) > 0
    assert {"batch 1, every draft right", "batch 1, int4 KV"} <= {*rates}


@on_both_devices
def test_a_wrong_kernel_is_not_timed(device, tmp_path, monkeypatch, capsys):
    def attend(self, queries, *_):
        return queries.contiguous()

    monkeypatch.setattr(triton_backend.ShapedPlan, "attend", attend)
    assert gpu.run(arguments("--toy", "--shape", "llada-8b", "--json", tmp_path / "out.json")) == 1
    assert "nothing was timed" in capsys.readouterr().out
    results = json.loads((tmp_path / "out.json").read_text())
    assert [row["passed"] for row in results["checks"][:4]] == [False] * 4
    assert "kernel" not in results


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    with pytest.raises(ValueError, match="no CUDA device"):
        gpu.run(arguments())
