import pytest
import torch

from affix.engine.attention.cpu import CpuAttention
from support.dense_attention import random_case


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_random_layouts(dtype):
    for seed in range(40):
        random_case(seed, dtype=dtype).check(CpuAttention())
    for seed in range(8):
        random_case(seed, dtype=dtype, longest_span=400).check(CpuAttention())
