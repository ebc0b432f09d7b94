"""What this processor can do."""

from functools import cache

import torch

_MATRIX_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}


@cache
def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether there are instructions for products in `dtype`, so that widening would be slower."""
    if dtype not in _MATRIX_FEATURES:
        return True
    features = getattr(torch.cpu, "get_capabilities", dict)()
    return any(features.get(name) for name in _MATRIX_FEATURES[dtype])
