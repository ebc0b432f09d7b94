"""How much an engine takes on, where it isn't told."""

import torch

from affix.engine.errors import ModelError
from affix.engine.models.hardware import free_memory
from affix.engine.models.spec import ModelSpec

# A CPU shares its memory with other replicas and the host tier; a GPU is the replica's own.
CPU_MEMORY_SHARE = 0.25
CPU_MAX_TOKENS = 1 << 20
GPU_MEMORY_SHARE = 0.92
GPU_WORKING_BYTES = 2 << 30
# Beyond 32 MiB, malloc maps new pages for each tensor, and faulting them in is a good part of
# the cost. A GPU's working memory must also hold the copies that sampling makes.
CPU_LOGIT_BYTES = 30 << 20
GPU_LOGIT_BYTES = 256 << 20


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
