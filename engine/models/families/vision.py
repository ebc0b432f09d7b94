"""The families that read images: how a prompt holds one, and how the text model attends to it."""

from dataclasses import replace
from typing import Any

from affix.engine.models.families import llama, names
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    require,
    text_settings,
    typed_config,
)
from affix.engine.models.spec import ModelSpec, Vision

_QWEN_SECTIONS = {"qwen3_vl": (24, 20, 20), "qwen3_5": (11, 11, 10), "qwen3_5_moe": (11, 11, 10)}


def idefics3(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(text := text_settings(settings), model_type="llama")
    return replace(llama.llama(text, make), names=names.IDEFICS3)


def qwen3_vl(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("qwen3_vl_text", text_settings(settings))
    return llama.llama_like(
        config, make, names.QWEN3_VL, biased=llama.biases(config.attention_bias)
    )


def read_vision(spec: ModelSpec, settings: RawConfig) -> Vision | None:
    """None if it has no vision tower, or one of a family that isn't served."""
    family = spec.family
    if not settings.get("vision_config"):
        return None
    if family in ("idefics3", "smolvlm"):
        config = typed_config(family, settings)
        side = config.vision_config.image_size // config.vision_config.patch_size
        patches = config.scale_factor**2
        products = _products(config.vision_config, patches)
        return Vision(config.image_token_id, products, tile_tokens=side**2 // patches)
    if family == "gemma3":
        config = typed_config(family, settings)
        side = config.vision_config.image_size // config.vision_config.patch_size
        return Vision(
            config.image_token_id,
            _products(config.vision_config, side**2 // config.mm_tokens_per_image),
            (config.boi_token_id, config.eoi_token_id),
            tile_tokens=config.mm_tokens_per_image,
            bidirectional="all",
        )
    if family == "gemma4":
        config = typed_config(family, settings)
        return Vision(
            config.image_token_id,
            _products(config.vision_config, config.vision_config.pooling_kernel_size**2),
            (config.boi_token_id, config.eoi_token_id),
            bidirectional="windowed" if config.text_config.use_bidirectional_attention else None,
            stand_in=config.text_config.pad_token_id,
        )
    if family not in _QWEN_SECTIONS:
        return None
    config = typed_config(family, settings)
    sections = config.text_config.rope_parameters.get("mrope_section", _QWEN_SECTIONS[family])
    pairs = range(spec.head_dim // 2)
    return Vision(
        config.image_token_id,
        _products(config.vision_config, config.vision_config.spatial_merge_size**2),
        (config.vision_start_token_id, config.vision_end_token_id),
        axes=tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs),
    )


def _products(tower: Any, patches: int) -> int:
    """Roughly: each layer's four square matrices and two wide ones, for each patch."""
    layers = getattr(tower, "depth", None) or tower.num_hidden_layers
    return int(
        patches * layers * tower.hidden_size * (4 * tower.hidden_size + 2 * tower.intermediate_size)
    )
