"""Images that attend within themselves or have three axes, on Triton and with padded steps."""

import pytest

from support.triton_devices import CUDA, needs_interpreter

# isort: split
from affix.engine import Request, Sampling
from affix.engine.attention.triton.backend import TritonAttention
from support.tiny_vision import VISION_FAMILIES, layout_of, png, reference_answer, vision_engine

INTERPRETED = [needs_interpreter, pytest.mark.slow]


@pytest.mark.parametrize(
    ("family", "device"),
    [pytest.param(family, "cpu", marks=INTERPRETED) for family in ("gemma3", "qwen3_vl")]
    + [pytest.param(family, "cuda", marks=CUDA) for family in VISION_FAMILIES],
)
def test_answers_equal_transformers(family, device):
    content = png(1, (40, 32)), "Why?"
    with vision_engine(family, device=device, attention=TritonAttention()) as engine:
        request = Request(layout_of(engine, *content), Sampling(max_tokens=3, ignore_eos=True))
        assert engine.generate(request).tokens == reference_answer(family, *content, tokens=3)[1]
