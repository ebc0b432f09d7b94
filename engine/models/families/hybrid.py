"""The families that have recurrent layers between those that attend."""

import math
from dataclasses import replace
from typing import Any

from affix.engine.errors import ModelError
from affix.engine.models.families import llama, names
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    chosen,
    require,
    text_settings,
    typed_config,
)
from affix.engine.models.spec import LayerAttention, ModelSpec, Recurrence
from affix.engine.models.tensor_names import TensorNames

_RECURRENT, _ATTENDING = ("linear_attention", "mamba"), ("full_attention", "attention")
# The second is how transformers writes it.
_UNLIMITED_STEPS = ([0, math.inf], [0, {"__float__": "Infinity"}])


def qwen3_5(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    return _qwen("qwen3_5_text", text_settings(settings), make, names.QWEN3_5)


def qwen3_5_moe(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(text := text_settings(settings), mlp_only_layers=[], decoder_sparse_step=1)
    require(text, norm_topk_prob=True)
    return _qwen("qwen3_5_moe_text", text, make, names.QWEN3_5)


def qwen3_next(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    return _qwen("qwen3_next", settings, make, names.QWEN3_NEXT)


def granite_hybrid(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, hidden_act="silu", normalization_function="rmsnorm")
    if (limits := settings.get("time_step_limit")) and limits not in _UNLIMITED_STEPS:
        raise ModelError(f"time_step_limit={limits!r} in its config is not supported")
    config = typed_config("granitemoehybrid", {**settings, "time_step_limit": None})
    biased = llama.biases(config.attention_bias)
    biased |= chosen(conv=config.mamba_conv_bias, recurrent=config.mamba_proj_bias)
    spec = llama.llama_like(config, make, names.GRANITE_HYBRID, biased=biased)
    spec = replace(spec, mlp_size=config.shared_intermediate_size)
    if config.num_local_experts:
        experts = replace(llama.experts_in_every_layer(config), shared_size=spec.mlp_size)
        spec = replace(spec, experts=experts)
    if config.position_embedding_type != "rope":
        spec = replace(spec, attention=(LayerAttention(spec.head_dim**-0.5),) * spec.layers)
    mamba = Recurrence(
        delta_rule=False,
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
        taps=config.mamba_d_conv,
    )
    return _interleaved(llama.with_multipliers(spec, config), mamba, config)


def _qwen(model_type: str, settings: RawConfig, make: MakeSpec, tensors: TensorNames) -> ModelSpec:
    require(settings, hidden_act="silu", attn_output_gate=True, output_gate_type="swish")
    config = typed_config(model_type, settings)
    spec = llama.llama_like(
        config,
        make,
        tensors,
        partial_rope=True,
        norm_offset=1.0,
        attention_gate=True,
        biased=llama.biases(config.attention_bias),
    )
    if model_type != "qwen3_5_text" and config.num_experts:
        shared = config.shared_expert_intermediate_size
        spec = replace(spec, experts=replace(llama.qwen_experts(config), shared_size=shared))
    delta_net = Recurrence(
        delta_rule=True,
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    return _interleaved(spec, delta_net, config)


def _interleaved(spec: ModelSpec, recurrence: Recurrence, config: Any) -> ModelSpec:
    kinds = config.layer_types
    if unknown := set(kinds).difference(_RECURRENT, _ATTENDING):
        raise ModelError(f"layers of type {min(unknown)!r} are not supported")
    if set(kinds).isdisjoint(_ATTENDING):
        raise ModelError("layer_types without any attention layer are not supported")
    if set(kinds).isdisjoint(_RECURRENT):
        return spec
    if recurrence.heads % recurrence.key_heads or recurrence.taps < 1:
        raise ValueError(f"its recurrent layers can't be {recurrence}")
    if recurrence.transition_dim > recurrence.value_dim:
        raise ModelError("a linear_key_head_dim above linear_value_head_dim is not supported")
    layers = zip(kinds, spec.attention, strict=True)
    attention = tuple(recurrence.layer if kind in _RECURRENT else own for kind, own in layers)
    return replace(spec, attention=attention, recurrence=recurrence, long_context=None)
