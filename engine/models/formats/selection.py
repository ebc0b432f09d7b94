"""Chooses the weight formats in which a device runs a model fastest."""

from typing import Any, NamedTuple

import torch

from affix.engine.kernels.library import (
    Library,
    has_matrix_unit,
    multiplies_natively,
    native_library,
)
from affix.engine.models.formats.dense import DenseFormat, OneDnnFormat, onednn_packs
from affix.engine.models.formats.integer import BlockSource, IntegerFormat
from affix.engine.models.formats.interface import WeightFormat
from affix.engine.models.formats.packed import PackedFormat, TwinFormat
from affix.engine.models.hardware import free_memory
from affix.engine.models.spec import ModelSpec

# With AMX or Arm's bfloat16, oneDNN wins once a pass is bound by arithmetic: beyond a few rows,
# and beyond this many multiplications a layer, which take about as long as Python's calls do.
_MEMORY_BOUND_ROWS = 4
_CALL_BOUND_PRODUCTS = 1 << 27
# Twins double the layers' memory, so they are kept only where this many models would fit.
_ROOM_FOR_TWINS = 9


class Formats(NamedTuple):
    layers: WeightFormat[Any]
    head: WeightFormat[Any]
    """Also the embeddings', to which it may be tied."""
    library: Library | None = None
    """The kernels that the layers are packed for, if they are."""
    most_native_rows: int | None = None
    """A larger batch is quicker in the Python pass."""


def select_formats(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, stored: BlockSource | None = None
) -> Formats:
    if not spec.integer_bits:
        return _float_formats(spec, device, dtype)
    library = native_library() if device.type == "cpu" else None
    floats = PackedFormat(library) if library else DenseFormat()
    # The head suffers most from rounding, and is a small part of a model.
    layers, head = (
        IntegerFormat(floats, stored, bits, device, dtype, library)
        for bits in (spec.finer_rounding, spec.rounding and 8)
    )
    return Formats(layers, head, None if dtype == torch.float16 else library)


def describe_kernels(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> str:
    """What multiplies a model's weights, for people to read."""
    if device.type != "cpu":
        return "Triton" if spec.integer_bits else "torch, with Triton attention"
    library = native_library()
    if library is None:
        return "torch"
    native = f"native {32 * library.lanes}-bit"
    if spec.integer_bits:
        return (
            f"{native} {'float32' if dtype == torch.float32 else f'integer ({library.integers})'}"
        )
    if not isinstance(_float_formats(spec, device, dtype).layers, PackedFormat):
        return "torch, with native attention"
    return f"{native} {'bfloat16' if library.paired and dtype == torch.bfloat16 else 'float32'}"


def _float_formats(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Formats:
    dense = DenseFormat()
    if device.type != "cpu" or dtype == torch.float16:
        return Formats(dense, dense)
    library = native_library()
    if dtype == torch.float32 or not multiplies_natively(dtype) or (library and library.paired):
        packed = PackedFormat(library) if library else dense
        return Formats(packed, packed, library)

    in_torch = OneDnnFormat() if onednn_packs(dtype) else dense
    if not library or _ROOM_FOR_TWINS * spec.parameters * dtype.itemsize >= free_memory(device):
        return Formats(in_torch, in_torch)
    products = spec.layer_parameters(spec.layers - 1, active=True)
    rows = 0 if has_matrix_unit(dtype) else _CALL_BOUND_PRODUCTS // products
    return Formats(TwinFormat(library, in_torch), in_torch, library, max(rows, _MEMORY_BOUND_ROWS))
