"""Builds the Triton kernels for a GPU that isn't here, and prints what came out as JSON.

    python -m support.triton_builds CAPABILITY [CASE...]

It runs as its own process, because Triton either interprets or compiles, once imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from affix.engine.attention.interface import AttentionKind, KVRun, Read, Scan
from affix.engine.attention.quantized_kv import narrowed
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Gpu
from affix.engine.attention.triton.probe import TritonProbe
from affix.engine.attention.triton.store import store_launch
from affix.engine.models.formats.block_triton import product_launch, widening_launch
from affix.engine.models.formats.grouped_triton import TritonGrouped
from affix.engine.models.formats.interface import Routes
from affix.engine.models.ops import rotation
from affix.engine.models.ops_triton import add_norm_launch, gate_launch
from affix.engine.models.recurrent_triton import scan_launches
from support.blocks import KINDS, random_blocks
from support.recurrence import random_recurrence


class Case(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rows: int
    reads: int = 1
    causal: bool = True
    window: int | None = None
    alibi: bool = False
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    sinks: bool = False
    parts: int = 2
    calibrated: bool = False


CASES = {
    "llama-decode": Case(32, 32, 128, rows=1),
    "llama-decode-batch": Case(32, 32, 128, rows=1, reads=16),
    "llama-question": Case(32, 32, 128, rows=32),
    "llama-longer-question": Case(32, 32, 128, rows=64),
    "llama-prefill": Case(32, 32, 128, rows=2048),
    "llada-block": Case(32, 32, 128, rows=32, causal=False),
    "llada-block-batch": Case(32, 32, 128, rows=32, reads=16, causal=False),
    "llada-recompute": Case(32, 32, 128, rows=1024, causal=False),
    "dream-block": Case(28, 4, 128, rows=32, causal=False),
    "dream-recompute": Case(28, 4, 128, rows=1024, causal=False),
    "mistral-prefill": Case(32, 8, 128, rows=2048, window=4096, dtype=torch.float16),
    "mpt-prefill": Case(32, 32, 80, rows=2048, alibi=True),
    "gemma-decode": Case(8, 4, 256, rows=1, window=1024),
    "gemma-prefill": Case(8, 4, 256, rows=2048),
    "gpt-oss-decode": Case(64, 8, 64, rows=1, window=128, sinks=True),
    "calibrated-decode": Case(32, 8, 128, rows=1, reads=16, calibrated=True),
    "calibrated-prefill": Case(32, 8, 128, rows=2048, calibrated=True),
    "phi-prefill": Case(32, 32, 96, rows=2048),
    "float32-decode": Case(9, 3, 64, rows=1, dtype=torch.float32),
    "int8-decode": Case(32, 8, 128, rows=1, reads=16, kv_dtype=torch.int8),
    "int8-prefill": Case(32, 8, 128, rows=2048, kv_dtype=torch.int8),
    "int4-decode": Case(32, 8, 128, rows=1, reads=16, kv_dtype=torch.uint8),
    "int4-prefill": Case(32, 8, 128, rows=2048, kv_dtype=torch.uint8),
}
# These, and the scans, are slow to build and spill registers. They are built only by name.
WIDE_CASES = {
    "gemma4-decode": Case(16, 2, 512, rows=1, reads=16),
    "latent-decode": Case(20, 1, 576, rows=1, reads=16, parts=1),
}


class AbsentGpu:
    """As much of a driver as compiling needs."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launches(case, capability):
    kv = torch.empty((case.parts, case.kv_heads, 4096, case.head_dim))
    keys = (kv := narrowed(kv, case.kv_dtype or case.dtype))[0]
    queries = torch.empty((case.rows * case.reads, case.heads, case.head_dim), dtype=case.dtype)
    encoding = {"frequencies": torch.ones(case.head_dim // 2)}
    if case.alibi:
        encoding = {"slopes": torch.ones(case.heads)}
    kind = AttentionKind(0.1, case.causal, case.window, **encoding)
    plan = TritonAttention(Gpu(capability)).plan(
        [Read(case.rows, [KVRun(0, 4096, 0)])] * case.reads, np.arange(len(queries))
    )
    shaped = plan.shaped(case.heads, keys)
    sinks = torch.ones(case.heads) if case.sinks else None
    correction = torch.empty(case.kv_heads, 2, case.head_dim) if case.calibrated else None
    yield from shaped.launches(
        queries, kv[0], kv[-1], kind, torch.empty_like(queries), sinks, correction
    )
    if case.reads > 1:
        probe = TritonProbe([KVRun(0, 4096, 0)], np.arange(len(queries)), keys.device)
        yield from probe.launches(queries, keys, kind, torch.empty(len(keys), 4096))
    qkv = queries.new_empty((len(queries), case.heads + case.parts * case.kv_heads, case.head_dim))
    turn = None if case.alibi else rotation(torch.arange(len(qkv)), kind.frequencies)
    yield store_launch(qkv, turn, kv, torch.arange(len(qkv)))


def products():
    row = torch.empty(1, 4096, dtype=torch.bfloat16)
    yield add_norm_launch(row, row, row[0], 1e-5, row)
    yield from (gate_launch(row, gelu, row[:, :2048]) for gelu in (False, True))
    for bits, offsets in KINDS:
        blocks, _ = random_blocks(128, 4096, bits, offsets)
        yield widening_launch(blocks, torch.empty(128, 4096, dtype=torch.bfloat16))
        for rows in (1, 16, 64):
            x = torch.empty(rows, 4096, dtype=torch.bfloat16)
            yield product_launch(x, blocks)[0]
    dense = torch.empty(8 * 128, 4096, dtype=torch.bfloat16)
    for weights in (dense, *(random_blocks(8 * 128, 4096, bits, False)[0] for bits in (4, 8))):
        for rows in (1, 512):
            x, routes = dense[:rows], Routes.of(torch.zeros(rows, 2, dtype=torch.int64), 8)
            yield TritonGrouped(weights, 128, None, False).launch(
                x, routes, x.new_empty(2 * rows, 128)
            )


def scans():
    """Qwen3.5's and Granite 4's."""
    for case in ((True, 32, 16, 128, 128), (False, 48, 1, 128, 64)):
        layer, *tensors = random_recurrence(*case, scans=[Scan(3, 0, 1)])
        yield from scan_launches(layer, *tensors, torch.empty(3, layer.sizes.value_size))


def describe(launch):
    built = launch.build()
    ptx = built.asm["ptx"]
    usage = resource_usage(built.asm["cubin"])
    return {
        "kernel": built.name,
        "lanes": launch.arguments.get("LANES"),
        "rows": launch.arguments.get("ROWS"),
        "tensor_cores": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async)", ptx))),
        "async_copies": "cp.async" in ptx,
        "registers": usage["REG"],
        "spilled_bytes": usage["STACK"] + usage["LOCAL"],
        "shared_bytes": built.metadata.shared,
    }


def resource_usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", report)}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    triton.runtime.driver.set_active(AbsentGpu(capability))
    others = {"products": products, "scans": scans}
    for name in sys.argv[2:] or [*CASES, "products"]:
        case = (CASES | WIDE_CASES).get(name)
        for launch in launches(case, capability) if case else others[name]():
            print(json.dumps({"case": name, **describe(launch)}), flush=True)
