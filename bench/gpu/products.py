"""Checks and times the products with integer weights and with experts, beside cuBLAS."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from affix.bench.gpu.workload import GpuWorkload, copies_to_cycle, microseconds
from affix.engine.models.formats.block_triton import triton_product
from affix.engine.models.formats.blocks import Blocks, rounded
from affix.engine.models.formats.grouped_triton import TritonGrouped
from affix.engine.models.formats.interface import Routes

_EXPERTS, _CHOSEN = 8, 2


def beside_references(workload: GpuWorkload) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each case's name, our result and float32's."""
    weights = _matrix(workload)
    inputs = [workload.noise(rows, weights.shape[1]) for rows in workload.sizes.product_rows]
    for bits in (8, 5, 4):
        blocks = rounded(weights, bits)
        ours = torch.cat([triton_product(x, blocks) for x in inputs])
        yield f"int{bits} weights", ours, torch.cat(inputs).float() @ blocks.widened().T
    x, size = inputs[-1], len(weights) // _EXPERTS
    choices = _choices(x)
    ours = TritonGrouped(weights, size, None, False)(x, Routes.of(choices, _EXPERTS))
    by_expert = (x.float() @ weights.float().T).view(len(x), _EXPERTS, size)
    yield "experts", ours, by_expert.take_along_dim(choices[..., None], 1).flatten(0, 1)


def measure(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    """Microseconds a call. The experts are the matrix's eighths, of which a row takes two."""
    weights = _matrix(workload)
    dense = [weights.clone() for _ in range(copies_to_cycle(workload, weights.nbytes))]
    packed = {bits: _copies(workload, rounded(weights, bits)) for bits in (8, 4)}
    experts = [TritonGrouped(each, len(each) // _EXPERTS, None, False) for each in dense]
    for rows in workload.sizes.product_rows:
        x = workload.noise(rows, weights.shape[1])
        routes = Routes.of(_choices(x), _EXPERTS)
        calls = {
            "cublas_us": [partial(torch.mm, x, each.T) for each in dense],
            **{
                f"int{bits}_us": [partial(triton_product, x, each) for each in copies]
                for bits, copies in packed.items()
            },
            "experts_us": [partial(each, x, routes) for each in experts],
        }
        yield {
            "case": f"{rows:,} by {weights.shape[1]:,} by {len(weights):,}",
            **{name: _time(workload, own) for name, own in calls.items()},
        }


def _time(workload: GpuWorkload, calls: list[partial[Tensor]]) -> float:
    return microseconds(workload, len(calls), lambda index: calls[index]())


def _matrix(workload: GpuWorkload) -> Tensor:
    """The one that opens the MLP, which has about half of a layer's weights."""
    return 0.02 * workload.noise(2 * workload.spec.mlp_size, workload.spec.hidden_size)


def _copies(workload: GpuWorkload, blocks: Blocks) -> list[Blocks]:
    count = copies_to_cycle(workload, blocks.words.nbytes)
    return [
        replace(blocks, words=blocks.words.clone(), factors=blocks.factors.clone())
        for _ in range(count)
    ]


def _choices(x: Tensor) -> Tensor:
    return torch.rand(len(x), _EXPERTS, device=x.device).topk(_CHOSEN).indices
