"""How much an engine takes on, where it isn't told."""

from typing import NamedTuple

import torch

from affix.engine.errors import ModelError
from affix.engine.models.hardware import free_memory
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.span_states import SLOTS_A_SPAN
from affix.kvstore.shapes import WindowShape, cache_groups, state_bytes

# A CPU shares its memory with other replicas and the host tier; a GPU is the replica's own.
CPU_MEMORY_SHARE = 0.25
CPU_MAX_TOKENS = 1 << 20
GPU_MEMORY_SHARE = 0.92
GPU_WORKING_BYTES = 2 << 30
# Beyond 32 MiB, malloc maps new pages for each tensor, and faulting them in is a good part of
# the cost. A GPU's working memory must also hold the copies that sampling makes.
CPU_LOGIT_BYTES = 30 << 20
GPU_LOGIT_BYTES = 256 << 20
# Of the device cache, for thin pages or for running requests' recurrent states.
SET_ASIDE_SHARE = 1 / 3
MOST_STATE_SLOTS = 340


def context_length(spec: ModelSpec, wanted: int | None) -> int:
    most = (spec.long_context or spec).max_positions
    if wanted is not None and not 1 <= wanted <= most:
        raise ModelError(f"--max-model-len is {wanted}, but {spec.name} takes 1 to {most} tokens")
    return wanted or spec.max_positions


def pool_pages(
    size: int | None, token_bytes: int, page_size: int, device: torch.device, ranks: int = 1
) -> int:
    """Call it once the weights are loaded. `size` and `token_bytes` are one rank's."""
    free = free_memory(device) // (ranks if device.type == "cpu" else 1)
    if size is None and device.type == "cpu":
        size = min(int(free * CPU_MEMORY_SHARE), CPU_MAX_TOKENS * token_bytes)
    elif size is None:
        size = max(int(free * GPU_MEMORY_SHARE) - GPU_WORKING_BYTES, free // 2)
    if size > free:
        raise ModelError(
            f"--device-cache is {size / 2**20:.0f} MiB, but {device} has only "
            f"{free / 2**20:.0f} MiB of memory free"
        )
    page_bytes = token_bytes * page_size
    if size < 2 * page_bytes:
        raise ModelError(
            f"a device cache of {size} bytes is too small: each page of this model takes "
            f"{page_bytes}, and it needs at least two"
        )
    return size // page_bytes


class PoolShares(NamedTuple):
    pages: int
    thin_pages: int = 0
    state_slots: int = 0
    thin_bytes: int = 0
    """Of a token in a thin page."""


def pool_shares(spec: ModelSpec, kv_dtype: str, pages: int, page_size: int) -> PoolShares:
    """Divides the memory of that many whole pages."""
    groups = cache_groups(spec.caches, kv_dtype)
    token_bytes = sum(shape.bytes_per_token for shape in groups)
    aside, page_bytes = int(pages * SET_ASIDE_SHARE), token_bytes * page_size
    if state := state_bytes(spec.caches):
        slots = min(max(1 + SLOTS_A_SPAN, aside * page_bytes // state), MOST_STATE_SLOTS)
        if (left := (pages * page_bytes - slots * state) // page_bytes) < 2:
            least = (slots * state + 3 * page_bytes) / 2**20
            raise ModelError(
                f"the device cache is too small for {spec.name}'s recurrent states: "
                f"--device-cache must be at least {least:.2f} MiB"
            )
        return PoolShares(left, state_slots=slots)
    thin = sum(shape.bytes_per_token for shape in groups if not isinstance(shape, WindowShape))
    if thin == token_bytes:
        return PoolShares(pages)
    return PoolShares(pages - aside, aside * token_bytes // thin, thin_bytes=thin)


def longest_pass(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> int | None:
    """Call it once the pool is made. The working memory already holds a step of the usual size."""
    if device.type == "cpu" or not spec.bidirectional:
        return None
    # Two layers' projections and attention results meet, beside the residual and its updates.
    widths = 2 * (spec.qkv_size + spec.heads * spec.head_dim) + 6 * spec.hidden_size
    spare = max(0, free_memory(device) - GPU_WORKING_BYTES)
    return default_token_budget(spec, device) + spare // (widths * dtype.itemsize)


def default_token_budget(spec: ModelSpec, device: torch.device) -> int:
    """Large enough for efficient products, and small enough that streams keep moving."""
    if device.type == "cuda":
        return 8192
    return 1024 if spec.bidirectional else 512


def logit_rows(spec: ModelSpec, device: torch.device) -> int:
    room = CPU_LOGIT_BYTES if device.type == "cpu" else GPU_LOGIT_BYTES
    return max(1, room // (4 * spec.vocab_size))


def least_patience(device: torch.device) -> float:
    """The seconds that any step may take. A GPU's may compile a kernel."""
    return 60.0 if device.type == "cuda" else 15.0
