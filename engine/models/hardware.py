"""Which device and dtype a model runs in, and whether it fits."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from affix.engine.errors import ModelError
from affix.engine.kernels.library import multiplies_natively, native_library
from affix.engine.models.spec import ModelSpec
from affix.kvstore.shapes import QUANTIZED_KV, LayerKV

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# The most, of a padded head's size, that an attention kernel keeps in shared memory.
_SHARED_VECTORS = 98
_PROC = Path("/proc")
_CGROUP = Path("/sys/fs/cgroup")
# By the controller's name in /proc/self/cgroup, which is empty in version 2.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ModelError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ModelError(f"there is no device {name}: torch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if name == "cuda" else device


def resolve_dtype(name: str, device: torch.device, spec: ModelSpec) -> str:
    """`auto` is a 16-bit type wherever the hardware computes in one."""
    if name == "float16" and spec.overflows_float16:
        raise ModelError(f"{spec.name} overflows in float16; use bfloat16 or float32")
    if name in DTYPES:
        return name
    if name != "auto":
        raise ModelError(f"unknown dtype {name!r}; use auto, {', '.join(DTYPES)}")
    if device.type == "cpu":
        # The integer kernels round their inputs, which float32 forbids.
        halved = multiplies_natively(torch.bfloat16) or (spec.integer_bits and native_library())
        return "bfloat16" if halved else "float32"
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if spec.overflows_float16:
        return "bfloat16" if has_bfloat16 else "float32"
    return "bfloat16" if has_bfloat16 and spec.stored_dtype != "float16" else "float16"


def resolve_kv_dtype(name: str, dtype: str, spec: ModelSpec) -> str:
    if name == "auto":
        return dtype
    if name not in QUANTIZED_KV:
        raise ModelError(f"unknown KV dtype {name!r}; use auto, int8 or int4")
    if spec.latent:
        raise ModelError(f"--kv-dtype {name} is not supported for the latent cache of {spec.name}")
    if name == "int4" and "qkv" in spec.biased:
        # Qwen2's are forty times the rest of a key, which would be lost in their rounding.
        raise ModelError(f"the keys of {spec.name} have biases, which int4 KV can't hold; use int8")
    unit = 4 if name == "int8" else 32
    for size in (cache.head_dim for cache in spec.caches if isinstance(cache, LayerKV)):
        if size % unit:
            raise ModelError(f"{name} KV needs a head size that {unit} divides, not {size}")
    return name


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take, within its container's limit."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if available := re.search(r"MemAvailable:\s*(\d+) kB", _read(_PROC / "meminfo")):
        return max(0, min([int(available[1]) * 1024, *_cgroup_room()]))
    import psutil

    return int(psutil.virtual_memory().available)


def release_freed_memory() -> None:
    """glibc keeps what loading freed, which can be a third of a model, for as long as it runs."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def check_fits(
    spec: ModelSpec, dtype: str, device: torch.device, copies: int = 1, ranks: int = 1
) -> None:
    """`copies` is how many replicas will share the device, and `ranks` how many divide a model."""
    if device.type == "cuda":
        gpu: Any = torch.cuda.get_device_properties(device)  # Its stub lacks this one.
        check_heads_fit(spec, dtype, gpu.shared_memory_per_block_optin)
    needed, free = copies * spec.weight_bytes(DTYPES[dtype].itemsize) // ranks, free_memory(device)
    if needed > free:
        replicas = f" on {copies} replicas" if copies > 1 else ""
        replicas += f" on each of {ranks} ranks" if ranks > 1 else ""
        remedy = "--dtype bfloat16" if dtype == "float32" else "--quantization int8"
        advice = "" if spec.integer_bits else f"; {remedy} halves that"
        kind = spec.weight_type if spec.integer_bits else dtype
        raise ModelError(
            f"{spec.name} is too large: {device} has {free / 2**30:.1f} GiB of memory free, and "
            f"its {kind} weights need {needed / 2**30:.1f} GiB{replicas}{advice}"
        )


def check_heads_fit(spec: ModelSpec, dtype: str, shared_bytes: int) -> None:
    """Heads beyond 256 components may need more shared memory than a GPU gives a program."""
    widest = max(spec.head_shape(index)[1] for index in range(spec.layers))
    needed = _SHARED_VECTORS * DTYPES[dtype].itemsize << (widest - 1).bit_length()
    if widest > 256 and needed > shared_bytes:
        raise ModelError(
            f"the heads of {spec.name}, {widest} wide in {dtype}, are not supported on this GPU: "
            f"they need {needed >> 10} KiB of shared memory, and it has {shared_bytes >> 10}"
        )


def _cgroup_room() -> Iterator[int]:
    """What each control group above this process has left. Cached files can be dropped."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cached_files = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _CGROUP / controller / ancestor
            limit, usage = _read(folder / limit_file), _read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                cached = re.findall(rf"(?m)^{cached_files} (\d+)", _read(folder / "memory.stat"))
                yield int(limit) - int(usage) + sum(map(int, cached))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
