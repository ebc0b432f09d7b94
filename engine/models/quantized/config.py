"""Reads a config's `quantization_config`, and refuses by name what can't be loaded."""

from collections.abc import Mapping
from typing import Any, Literal

from affix.engine.errors import ModelError
from affix.engine.models.spec import Quantization

Config = Mapping[str, Any]

_METHODS = ("awq", "gptq", "compressed-tensors", "fp8", "mxfp4")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_SCALE_AND_OFFSET_BITS = 1


def read_quantization(settings: Config) -> Quantization | None:
    config = settings.get("quantization_config") or settings.get("quantization")
    if not config and (older := settings.get("compression_config")):
        return _compressed({**older, **older.get("quantization_config", {})})
    if not config:
        return None
    method = str(config.get("quant_method", "")).lower() if isinstance(config, dict) else ""
    if method not in _METHODS:
        how = f" ({method})" if method else ""
        raise ModelError(
            f"quantized weights{how} are not supported (supported: GGUF, {', '.join(_METHODS)})"
        )
    if method == "mxfp4":
        # Only experts are packed, in 4.5 bits. The rest of a layer adds up to half a bit.
        return Quantization("mxfp4", "MXFP4", 5)
    return {"awq": _awq, "gptq": _gptq, "fp8": _fp8}.get(method, _compressed)(config)


def _awq(config: Config) -> Quantization:
    _require("AWQ version", config.get("version") or config.get("format") or "gemm", "gemm")
    _require("AWQ backend", config.get("backend") or "auto", "auto", "autoawq")
    _require("AWQ with bits", config.get("bits", 4), 4)
    _check_group("AWQ", config.get("group_size"))
    return Quantization("awq", "AWQ 4-bit", 4 + _SCALE_AND_OFFSET_BITS)


def _gptq(config: Config) -> Quantization:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    _require(
        "GPTQ format", "marlin" if config.get("is_marlin_format") else layout, "gptq", "gptq_v2"
    )
    _require("GPTQ pack_dtype", config.get("pack_dtype") or "int32", "int32")
    _require("GPTQ with bits", bits := config["bits"], 4, 8)
    _check_group("GPTQ", config.get("group_size"))
    method: Literal["gptq", "gptq_v2"] = "gptq" if layout == "gptq" else "gptq_v2"
    return Quantization(method, f"GPTQ {bits:g}-bit", bits + _SCALE_AND_OFFSET_BITS)


def _fp8(config: Config) -> Quantization:
    _require("FP8 scale_fmt", config.get("scale_fmt") or "float", "float", "ue8m0")
    return Quantization(
        "fp8", "FP8", None, block_shape=tuple(config.get("weight_block_size") or ())
    )


def _compressed(config: Config) -> Quantization | None:
    if config.get("transform_config"):
        raise ModelError("compressed-tensors with a transform_config is not supported")
    # Dense means that pruned weights are stored as zeros, like any others.
    sparsity = config.get("sparsity_config") or {"format": "dense"}
    _require("the sparsity_config format", sparsity.get("format"), "dense")
    if config.get("sparsity_config") and not config.get("config_groups"):
        return None
    integer_bits, block_shape = [], ()
    for group in config["config_groups"].values():
        layout, weights = group.get("format") or config["format"], group["weights"]
        _require("compressed-tensors format", layout, *_COMPRESSED_FORMATS)
        if weights["type"] == "int":
            widths = (4, 8) if layout == "pack-quantized" else (8,)
            _require(f"{layout} with num_bits", weights["num_bits"], *widths)
            _require("an integer strategy of", weights["strategy"], "tensor", "channel", "group")
            _check_group("compressed-tensors", weights.get("group_size"))
            integer_bits.append(weights["num_bits"])
        else:
            _require("floating-point weights with num_bits", weights["num_bits"], 8)
            block_shape = tuple(weights.get("block_structure") or block_shape)
    if not integer_bits:
        return Quantization("compressed-tensors", "FP8", None, block_shape=block_shape)
    name, bits = f"compressed-tensors {min(integer_bits):g}-bit", max(integer_bits)
    return Quantization(
        "compressed-tensors", name, bits + _SCALE_AND_OFFSET_BITS, block_shape=block_shape
    )


def _check_group(method: str, size: int | None) -> None:
    if size and size > 0 and size % 32:
        raise ModelError(f"{method} in groups of {size} is not supported, only multiples of 32")


def _require(what: str, value: object, *supported: object) -> None:
    if (value.lower() if isinstance(value, str) else value) not in supported:
        raise ModelError(
            f"{what} {value!r} is not supported, only {', '.join(map(str, supported))}"
        )
