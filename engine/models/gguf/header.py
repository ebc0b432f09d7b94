"""Translates a GGUF header into config.json, a tokenizer's files and a table of tensors."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType

from affix.engine.errors import ModelError
from affix.engine.models.gguf.architectures import check_architecture, config_of
from affix.engine.models.gguf.tokenizer import end_tokens, write_tokenizer

FLOAT_TYPES = ("F32", "F16", "BF16")
# Their weights are points of a lattice, which no kernel here reads. They load as 8-bit blocks.
WIDENED_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
# The bits that a weight of each type takes in memory.
INTEGER_TYPES = {
    "Q8_0": 8.5,
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 5.5,
    "Q5_1": 6,
    "Q2_K": 4,
    "Q3_K": 4,
    "Q4_K": 5,
    "Q5_K": 6,
    "Q6_K": 7,
    "MXFP4": 4.5,
    "IQ4_NL": 4.5,
    "IQ4_XS": 4.5,
    **dict.fromkeys(WIDENED_TYPES, 8.5),
}
_TENSORS = "tensors.json"
_OF_A_PRODUCT = re.compile(r"blk\.\d+\.(?!ffn_gate_inp|ssm_conv1d|ssm_norm)\w+\.weight")
# Far above any model's. The reader takes time and memory for each, even in a run of zeros.
_MOST_STRINGS, _MOST_TENSORS = 1 << 21, 1 << 14
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufTensorInfo(NamedTuple):
    kind: str
    shape: list[int]
    """In torch's order."""
    offset: int
    size: int
    part: int
    """Which of a split model's files holds it."""


class _BoundedReader(GGUFReader):
    """The package's reader believes every length, and walks an array one item at a time."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError(f"what starts at byte {offset:,} would end beyond the file")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
            [count] = self._get(orig_offs + 4, np.uint64)
            if scalar := self.gguf_scalar_to_np.get(kind):
                values = self._get(orig_offs + 12, scalar, count)
                return 12 + values.nbytes, [values], [0], [GGUFValueType.ARRAY, kind]
            if count > _MOST_STRINGS:
                raise ValueError(f"the array at byte {orig_offs:,} claims {count:,} items")
            if kind == GGUFValueType.STRING:
                size, strings = self._strings(orig_offs + 12, int(count))
                return 12 + size, strings, list(range(count)), [GGUFValueType.ARRAY, kind]
        return super()._get_field_parts(orig_offs, raw_type)

    def _strings(self, start: int, count: int) -> tuple[int, list[memoryview]]:
        data, at, strings = self.data.data, start, []
        for _ in range(count):
            end = at + 8 + int.from_bytes(data[at : at + 8], "little")
            if end > len(data):
                raise ValueError(f"the text at byte {at:,} would end beyond the file")
            strings.append(data[at + 8 : end])
            at = end
        return at - start, strings

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        if count > _MOST_TENSORS:
            raise ValueError(f"it claims {count:,} tensors")
        return super()._build_tensor_info(offs, count)


def translate(files: Sequence[Path], folder: Path) -> None:
    """Only the headers of a model's `files` are read. Raises `ModelError`."""
    metadata, tensors = _read_parts(files)
    try:
        config = _config(metadata, tensors)
        write_tokenizer(metadata, folder)
        generation = _generation_config(metadata)
    except ModelError:
        raise
    except KeyError as error:
        raise ModelError(f"its metadata lacks {error}") from None
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise ModelError(f"its metadata has a value that can't be right: {error}") from error
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / _TENSORS).write_text(json.dumps(tensors))


def read_entries(folder: Path) -> dict[str, GgufTensorInfo]:
    listed = json.loads((folder / _TENSORS).read_bytes())
    return {name: GgufTensorInfo(*fields) for name, fields in listed.items()}


def layer_types(entries: Mapping[str, GgufTensorInfo]) -> Counter[str]:
    """How many of the layers' weights each type holds."""
    counts = Counter[str]()
    for name, entry in entries.items():
        if len(entry.shape) > 1 and _OF_A_PRODUCT.fullmatch(name):
            counts[entry.kind] += math.prod(entry.shape)
    return counts


def unsupported_type(name: str) -> ModelError:
    supported = ", ".join((*FLOAT_TYPES, *INTEGER_TYPES))
    return ModelError(f"the GGUF type {name} is not supported (supported: {supported})")


def _read_parts(files: Sequence[Path]) -> tuple[dict[str, Any], dict[str, GgufTensorInfo]]:
    """The first has the metadata."""
    headers = [_read(file, part) for part, file in enumerate(files)]
    metadata = headers[0][0]
    for part, (own, _) in enumerate(headers):
        if (own.get("split.no", 0), own.get("split.count") or 1) != (part, len(files)):
            raise ModelError(
                "the parts of a split file must lie together under the names that they were "
                "given, such as NAME-00001-of-00003.gguf"
            )
    tensors = {name: entry for _, own in headers for name, entry in own.items()}
    if len(files) > 1 and metadata.get("split.tensors.count") != len(tensors):
        raise ModelError("its parts weren't split from the same file")
    return metadata, tensors


def _read(file: Path, part: int) -> tuple[dict[str, Any], dict[str, GgufTensorInfo]]:
    try:
        reader = _BoundedReader(file)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        what = f"its part {part + 1}" if part else "it"
        raise ModelError(f"{what} is damaged, incomplete or not a GGUF file: {error}") from error
    if reader.byte_order != "I":
        raise ModelError("big-endian GGUF files are not supported")
    return metadata, {
        tensor.name: GgufTensorInfo(
            tensor.tensor_type.name,
            tensor.shape.tolist()[::-1],
            int(tensor.data_offset),
            int(tensor.n_bytes),
            part,
        )
        for tensor in reader.tensors
    }


def _generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Unlike config.json, it is no part of the model's identity."""
    generation: dict[str, Any] = {"eos_token_id": end_tokens(metadata)}
    for name, key in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        # In float32, 0.6 is 0.60000002.
        generation[name] = float(f"{value:.7g}") if isinstance(value, float) else value
    return generation


def _config(metadata: Mapping[str, Any], tensors: Mapping[str, GgufTensorInfo]) -> dict[str, Any]:
    if metadata.get("general.type", "model") != "model":
        raise ModelError(f"it holds no model, but the type {metadata['general.type']!r}")
    check_architecture(metadata.get("general.architecture"))
    family = metadata["general.architecture"]
    if unknown := {entry.kind for entry in tensors.values()} - {*FLOAT_TYPES, *INTEGER_TYPES}:
        raise unsupported_type(min(unknown))
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    for name in ("token_embd.weight", f"blk.{own['block_count'] - 1}.attn_norm.weight"):
        if name not in tensors:
            raise ModelError(f"it has no {name}")
    ends = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    return config_of(family, own, {name: entry.shape for name, entry in tensors.items()}) | {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token for token in ends if token is not None],
    }
