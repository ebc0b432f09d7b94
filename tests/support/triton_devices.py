"""Where Triton kernels run in tests: the interpreter on a CPU, or CUDA under `pytest -m gpu`."""

import pytest
import torch

triton = pytest.importorskip("triton")

INTERPRETED = triton.knobs.runtime.interpret
needs_interpreter = pytest.mark.skipif(not INTERPRETED, reason="TRITON_INTERPRET is not 1")
needs_cuda = pytest.mark.skipif(
    INTERPRETED or not torch.cuda.is_available(), reason="needs CUDA, without TRITON_INTERPRET"
)
CUDA = (pytest.mark.gpu, needs_cuda)

on_both_devices = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=CUDA)]
)
