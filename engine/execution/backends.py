"""Picks the attention back end, and whether steps run as CUDA graphs. Triton loads only if used."""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import AttentionBackend
from affix.engine.models.batch import Batch
from affix.engine.models.transformer import Model


def default_attention(device: torch.device) -> AttentionBackend:
    if device.type == "cpu":
        return CpuAttention()
    from affix.engine.attention.triton.backend import TritonAttention

    return TritonAttention()


def can_capture(attention: AttentionBackend) -> bool:
    triton_backend = sys.modules.get("affix.engine.attention.triton.backend")
    return triton_backend is not None and isinstance(attention, triton_backend.TritonAttention)


def bind_forward(
    model: Model, kv: Tensor, attention: AttentionBackend, graphs: bool
) -> Callable[[Batch], Tensor]:
    if not graphs:
        return partial(model.forward, kv=kv, backend=attention)
    from affix.engine.attention.triton.backend import TritonAttention
    from affix.engine.execution.graphs import GraphRunner

    assert isinstance(attention, TritonAttention)
    return GraphRunner(model, kv, attention).forward
