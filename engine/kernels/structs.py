"""The structures that the C kernels take, field for field. See native/*.h for their meaning."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 5, torch.uint8: 6}
PAIRS, ROUNDED_BLOCKS, WIDENED_BLOCKS = 3, 7, 8
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "clamped_swiglu": 5}


def address(tensor: Tensor | None) -> int | None:
    """The caller keeps the tensor alive while a kernel may read it."""
    return None if tensor is None else tensor.data_ptr()


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class LinearStruct(Structure):
    _fields_ = _fields(
        (c_void_p, "weight bias order next"),
        (c_int64, "inputs outputs format activation stride bits offsets codebook gated"),
    )


class ProductStruct(Structure):
    _fields_ = _fields((LinearStruct, "layer"), (c_void_p, "x y"), (c_int64, "rows"))


class PlanStruct(Structure):
    _fields_ = _fields(
        (c_void_p, "jobs parts positions partial_of first_partial turns moved slopes"),
        (c_int64, "job_count rows most_job_rows causal window"),
        (c_double, "scale"),
    )


class AttentionStruct(Structure):
    _fields_ = _fields(
        (c_void_p, "plan queries keys values output partials sinks correction drawn"),
        (c_int64, "query_stride head_stride heads kv_heads head_dim format"),
    )


class NormStruct(Structure):
    _fields_ = _fields((c_void_p, "weight bias"), (c_double, "eps"), (c_int64, "rms"))


class MixtureStruct(Structure):
    _fields_ = _fields(
        (LinearStruct, "router"),
        (c_void_p, "ups downs bias gains"),
        (c_int64, "count chosen groups chosen_groups sigmoid renormalized"),
        (c_double, "scale"),
    )


class RecurrentStruct(Structure):
    _fields_ = _fields(
        (LinearStruct, "rates"),
        (NormStruct, "norm"),
        (c_void_p, "conv conv_bias decay step_bias skip"),
        (c_int64, "delta_rule heads key_heads key_dim value_dim taps"),
    )


class LatentStruct(Structure):
    _fields_ = _fields(
        (NormStruct, "query_norm key_norm"),
        (LinearStruct, "query_up key"),
        (c_void_p, "absorb expand"),
        (c_int64, "heads rank"),
    )


class LayerStruct(Structure):
    _fields_ = _fields(
        (NormStruct, "attention_norm query_norm key_norm value_norm mlp_norm"),
        (NormStruct, "attention_post_norm mlp_post_norm"),
        (NormStruct, "router_norm experts_norm after_mlp after_experts injection_norm"),
        (LinearStruct, "qkv attention_gate out up down shared_gate injection_gate injection_out"),
        (MixtureStruct, "mixture"),
        (RecurrentStruct, "recurrent"),
        (LatentStruct, "latent"),
        (c_void_p, "sinks correction"),
        (c_int64, "kind qkv_size"),
        (c_double, "scale canvas_scale"),
    )


class KindStruct(Structure):
    _fields_ = _fields(
        (AttentionStruct, "attention"), (c_void_p, "frequencies rotations"), (c_double, "gain")
    )


class CacheStruct(Structure):
    _fields_ = _fields((c_void_p, "keys values"), (c_int64, "head_stride"))


class LowRankStruct(Structure):
    _fields_ = _fields((c_void_p, "a b firsts"), (c_int64, "rank depth format"))


class TermsStruct(Structure):
    _fields_ = _fields((c_void_p, "terms starts shrunk"), (c_int64, "count most_rank product"))


class PassStruct(Structure):
    _fields_ = _fields(
        (c_void_p, "layers kinds caches slots positions residual normed qkv injected"),
        (c_void_p, "attended inner update mixing scans"),
        (c_int64, "scan_count"),
        (NormStruct, "final_norm"),
        (c_int64, "rows layer_count kind_count parallel_mlp canvas"),
        (c_double, "qkv_clip residual_scale"),
        (c_int64, "first_step end_step fills_rotations"),
        (TermsStruct, "terms"),
    )
