"""The families that cache a latent: DeepSeek-V3, and GLM's that follow it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from affix.engine.models.families import llama, names
from affix.engine.models.families.positions import read_rope
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    activation_of,
    require,
    typed_config,
)
from affix.engine.models.spec import Experts, Latent, ModelSpec
from affix.kvstore.shapes import LatentKV


def deepseek_v3(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = _config("deepseek_v3", settings)
    return _latent(config, make, range(config.first_k_dense_replace, config.num_hidden_layers))


def glm4_moe_lite(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = _config("glm4_moe_lite", settings)
    kinds = enumerate(config.mlp_layer_types)
    return _latent(config, make, (index for index, kind in kinds if kind == "sparse"))


def _config(model_type: str, settings: RawConfig) -> Any:
    require(settings, attention_bias=False, scoring_func="sigmoid", topk_method="noaux_tc")
    require(settings, moe_layer_freq=1, num_key_value_heads=settings.get("num_attention_heads"))
    return typed_config(model_type, settings)


def _latent(config: Any, make: MakeSpec, sparse: Iterable[int]) -> ModelSpec:
    latent = Latent(
        rank=config.kv_lora_rank,
        query_rank=config.q_lora_rank,
        rotated=config.qk_rope_head_dim,
        unrotated=config.qk_nope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=config.rope_interleave,
    )
    width, layers = latent.rotated + latent.rank, config.num_hidden_layers
    rope = read_rope(config, latent.rotated, unturned=latent.rank)
    scale, scaling = (latent.rotated + latent.unrotated) ** -0.5, config.rope_parameters
    if scaling["rope_type"] != "default" and scaling.get("mscale_all_dim"):
        scale *= (1 + 0.1 * scaling["mscale_all_dim"] * math.log(max(1, scaling["factor"]))) ** 2
    experts = Experts(
        count=config.n_routed_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        layers=frozenset(sparse),
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
        sigmoid=True,
        renormalized=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        chosen_groups=config.topk_group,
    )
    return make(
        **llama.sizes_of(config) | {"kv_heads": 1, "head_dim": width},
        # One more layer is published, for drafting.
        names=replace(names.DEEPSEEK, unused=rf"layers\.{layers}\."),
        max_positions=rope.max_positions,
        attention=(replace(rope.attention(), scale=scale, cache=LatentKV(width)),) * layers,
        movable_spans=rope.static,
        latent=latent,
        experts=experts,
        activation=activation_of(config.hidden_act),
    )
