"""What this processor can do."""

from collections.abc import Mapping
from functools import cache

import torch

_PRODUCT_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}


@cache
def features() -> Mapping[str, object]:
    """Instruction sets by name, and `cpu_name`."""
    return dict(torch.cpu.get_capabilities())


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether there are instructions for products in `dtype`, so that widening would be slower."""
    names = _PRODUCT_FEATURES.get(dtype)
    return names is None or any(features().get(name) for name in names)


def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether Intel's AMX multiplies in `dtype`."""
    names = _PRODUCT_FEATURES.get(dtype, ())
    return any(features().get(name) for name in names if name.startswith("amx"))
