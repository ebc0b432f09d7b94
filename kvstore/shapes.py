"""What each layer of a model caches, and the tensors that hold it on and off the device."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

QUANTIZED_KV = ("int8", "int4")
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1}


@dataclass(frozen=True, slots=True)
class LayerKV:
    """A key and a value for each token and head."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    """How far back it is read. Pages keep all of it, since a later prompt may branch anywhere."""


@dataclass(frozen=True, slots=True)
class WindowKV(LayerKV):
    """A running request gives it up behind the window. Thin pages have no room for it."""


@dataclass(frozen=True, slots=True)
class LatentKV:
    """One vector for each token, from which every head's key and value follow."""

    width: int


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One float32 state for a whole sequence, so a prompt goes on only from where one was kept."""

    size: int


@dataclass(frozen=True, slots=True)
class BorrowedKV:
    """Nothing of its own: it reads what an earlier layer caches."""

    layer: int


LayerCache = LayerKV | LatentKV | RecurrentState | BorrowedKV


@dataclass(frozen=True, slots=True)
class KVShape:
    """KV for n tokens is a tensor [layers, parts, kv_heads, n, head_dim]."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    parts: int = 2
    """Keys and then values; or else one latent, or in int4 one row for both."""

    @property
    def row_bytes(self) -> int:
        """Of one head's key or value."""
        if self.dtype in QUANTIZED_KV:
            return quantized_row_bytes(self.head_dim)
        return self.head_dim * _DTYPE_BYTES[self.dtype]

    @property
    def bytes_per_token(self) -> int:
        return self.layers * self.parts * self.kv_heads * self.row_bytes


@dataclass(frozen=True, slots=True)
class WindowShape(KVShape):
    """That of `WindowKV` layers."""


def quantized_row_bytes(head_dim: int) -> int:
    """The last axis is then longer than `head_dim`: the codes' scales follow them."""
    return head_dim + 4 * -(-head_dim // 32) + 4


def cache_groups(caches: Sequence[LayerCache], dtype: str) -> dict[KVShape, list[int]]:
    """The tensors that a pool needs, each with the layers that it holds."""
    groups: dict[KVShape, list[int]] = {}
    for index, cache in enumerate(caches):
        match cache:
            case LayerKV(kv_heads, head_dim):
                kind = WindowShape if isinstance(cache, WindowKV) else KVShape
                shape = kind(1, kv_heads, head_dim, dtype, parts=1 if dtype == "int4" else 2)
                groups.setdefault(shape, []).append(index)
            case LatentKV(width):
                groups.setdefault(KVShape(1, 1, width, dtype, parts=1), []).append(index)
            case BorrowedKV(lender) if not any(lender in own for own in groups.values()):
                raise ValueError(f"layer {index} reads layer {lender}, which has cached nothing")
    if not groups:
        raise ValueError("no layer caches anything for each token")
    if all(isinstance(shape, WindowShape) for shape in groups):  # A thin page would be empty.
        groups = {KVShape(*astuple(shape)): layers for shape, layers in groups.items()}
    return {replace(shape, layers=len(layers)): layers for shape, layers in groups.items()}


def state_bytes(caches: Sequence[LayerCache]) -> int:
    return 4 * sum(cache.size for cache in caches if isinstance(cache, RecurrentState))


def stored_shape(groups: Sequence[KVShape]) -> KVShape:
    """Off the device, unlike groups lie side by side, in one row of bytes for each token."""
    if len(groups) == 1:
        return groups[0]
    return KVShape(1, 1, sum(group.bytes_per_token for group in groups), "uint8", parts=1)
