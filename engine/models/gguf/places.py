"""Where a GGUF file keeps each of a checkpoint's tensors, once they are cut and sorted."""

import re
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from affix.engine.models.families.names import LLAMA, QWEN3_5
from affix.engine.models.spec import ModelSpec, Recurrence
from affix.engine.models.tensor_names import TensorNames

# By a module's own name, those that it may have in a file. The first that is there counts.
_OUTER = {
    "embed_tokens": ("token_embd",),
    "embed_tokens_per_layer": ("per_layer_token_embd",),
    "per_layer_model_projection": ("per_layer_model_proj",),
    "per_layer_projection_norm": ("per_layer_proj_norm",),
    "norm": ("output_norm",),
    "lm_head": ("output",),
}
_IN_A_LAYER = {
    "input_layernorm": ("attn_norm",),
    "post_attention_layernorm": ("post_attention_norm", "ffn_norm"),
    "pre_feedforward_layernorm": ("ffn_norm",),
    "post_feedforward_layernorm": ("post_ffw_norm",),
    **{f"{kind}_proj": (f"attn_{kind}", "attn_qkv") for kind in "qkv"},
    **{f"{kind}_norm": (f"attn_{kind}_norm",) for kind in "qk"},
    "qkv_proj": ("attn_qkv",),
    "o_proj": ("attn_output",),
    **{f"{kind}_proj": (f"ffn_{kind}", f"ffn_{kind}_shexp") for kind in ("gate", "up", "down")},
    "gate_up_proj": ("ffn_up",),
    "router": ("ffn_gate_inp",),
    "shared_expert_gate": ("ffn_gate_inp_shexp",),
    # Latent attention.
    **{f"{kind}_proj": (f"attn_{kind}",) for kind in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"{kind}_a_layernorm": (f"attn_{kind}_a_norm",) for kind in ("q", "kv")},
    "kv_a_proj_with_mqa": ("attn_kv_a_mqa",),
    # Recurrent layers.
    "in_proj": ("ssm_in",),
    "in_proj_qkvz": ("ssm_in",),
    "in_proj_ba": ("ssm_ba",),
    "in_proj_qkv": ("attn_qkv", "attn_qkv_gate"),
    "in_proj_z": ("attn_gate", "attn_qkv_gate"),
    "in_proj_b": ("ssm_beta", "ssm_beta_alpha", "ssm_ba"),
    "in_proj_a": ("ssm_alpha", "ssm_beta_alpha", "ssm_ba"),
    "conv1d": ("ssm_conv1d",),
    "norm": ("ssm_norm",),
    "out_proj": ("ssm_out",),
    # Gemma 4.
    "pre_feedforward_layernorm_2": ("pre_ffw_norm_2",),
    **{f"post_feedforward_layernorm_{n}": (f"post_ffw_norm_{n}",) for n in (1, 2)},
    "per_layer_input_gate": ("inp_gate",),
    "per_layer_projection": ("proj",),
    "post_per_layer_input_norm": ("post_norm",),
}
_OF_EXPERTS = {
    **{f"{kind}_proj": (f"ffn_{kind}_exps", "ffn_gate_up_exps") for kind in ("gate", "up")},
    "down_proj": ("ffn_down_exps",),
}
# Tensors that are neither a module's weight nor its bias.
_LOOSE = {
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
# Tensors that hold several modules' rows, and those in order.
_FUSED = {
    "attn_qkv": ("q_proj", "k_proj", "v_proj"),
    "attn_qkv_gate": ("in_proj_qkv", "in_proj_z"),
    "ssm_beta_alpha": ("in_proj_b", "in_proj_a"),
    "ssm_ba": ("in_proj_b", "in_proj_a"),
    "ffn_gate_up_exps": ("gate_proj", "up_proj"),
}
# llama.cpp turns neighbouring components in these families, and we pair a head's two halves.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe", "granitemoehybrid", "smollm3")
_LAYER, _EXPERT = (re.compile(rf"\.{kind}\.(\d+)\.") for kind in ("layers", "experts"))


class StoredAs(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """What the file must have there, or for each expert, axes of one aside."""
    expert: int | None = None
    rows: Tensor | None = None
    """Those to take, in order, unless that is all."""
    columns: Tensor | None = None


def unfused_names(spec: ModelSpec, stored: Container[str]) -> TensorNames:
    """A module for each matrix that a file holds apart, since their types may differ."""
    names = spec.names
    if names.experts:
        *up, down = (name.replace("mlp", "experts.{}") for name in (*LLAMA.up, LLAMA.down))
        experts = replace(names.experts, router="router", up=tuple(up), down=down)
        names = replace(names, experts=experts)
    if spec.family == "granitemoehybrid":
        return replace(names, up=LLAMA.up, down=LLAMA.down)
    if names.recurrent and not any(f"blk.{n}.ssm_in.weight" in stored for n in range(spec.layers)):
        return replace(names, recurrent=QWEN3_5.recurrent)
    return names


def find(spec: ModelSpec, stored: Container[str], name: str, shape: tuple[int, ...]) -> StoredAs:
    """Of a tensor of the checkpoint. If the file lacks it, its usual place."""
    *_, module, kind = name.split(".")
    layer, expert = (
        int(found[1]) if (found := pattern.search(name)) else None for pattern in (_LAYER, _EXPERT)
    )
    prefix = "" if layer is None else f"blk.{layer}."
    if kind in _LOOSE:
        module, place = kind, StoredAs(prefix + _LOOSE[kind], shape)
    else:
        table = _OUTER if layer is None else _IN_A_LAYER if expert is None else _OF_EXPERTS
        present = (own for own in table[module] if f"{prefix}{own}.{kind}" in stored)
        own = next(present, table[module][0])
        place = StoredAs(f"{prefix}{own}.{kind}", shape, expert)
        if layer is not None and module in _FUSED.get(own, ()):
            place = _share(place, spec, layer, own, _FUSED[own].index(module))

    order = None
    if spec.family in _INTERLEAVED and module in ("q_proj", "k_proj"):
        order = torch.arange(shape[0]).view(-1, spec.head_dim // 2, 2).mT.flatten()
    elif spec.recurrence and spec.family.startswith("qwen3_5") and ".linear_attn." in name:
        if module == "out_proj":
            return place._replace(columns=_grouped_heads(spec.recurrence, shape[1]))
        order = None if module == "norm" else _grouped_heads(spec.recurrence, shape[0])
    if order is None:
        return place
    return place._replace(rows=order if place.rows is None else place.rows[order])


def _share(place: StoredAs, spec: ModelSpec, layer: int, fused: str, index: int) -> StoredAs:
    """A module's rows, of a tensor that holds others' too."""
    sizes, groups, recurrence = [place.shape[0]] * 2, 1, spec.recurrence
    if fused == "attn_qkv":
        kv_heads, head_dim = spec.head_shape(layer)
        sizes = [n * head_dim for n in (spec.heads * (1 + spec.attention_gate), kv_heads, kv_heads)]
    elif fused == "attn_qkv_gate" and recurrence:
        sizes = [recurrence.channels, recurrence.value_size]
    elif fused == "ssm_ba" and recurrence:
        groups = recurrence.key_heads
    rows = torch.arange(sum(sizes)).view(groups, -1)
    own = rows.split_with_sizes([size // groups for size in sizes], 1)[index]
    return place._replace(shape=(sum(sizes), *place.shape[1:]), rows=own.flatten())


def _grouped_heads(sizes: Recurrence, count: int) -> Tensor | None:
    """In a file, Qwen3.5's value heads take turns among the key heads, after any q and k."""
    if sizes.heads == sizes.key_heads:
        return None
    start = 2 * sizes.key_size if count == sizes.channels else 0
    values = torch.arange(start, count).view(sizes.heads // sizes.key_heads, sizes.key_heads, -1)
    return torch.cat([torch.arange(start), values.transpose(0, 1).flatten()])
