"""Each supported family's configuration, translated into a `ModelSpec`."""

from collections.abc import Callable

from affix.engine.models.families import diffusion, layer_norm, llama
from affix.engine.models.families.reading import MakeSpec, RawConfig
from affix.engine.models.spec import ModelSpec

_READERS: dict[str, Callable[[RawConfig, MakeSpec], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": llama.qwen3_moe,
    "granite": llama.granite,
    "granitemoe": llama.granite_moe,
    "gemma3": llama.gemma3,
    "gemma3_text": llama.gemma3,
    "phi3": llama.phi3,
    "smollm3": llama.smollm3,
    "falcon": layer_norm.falcon,
    "mpt": layer_norm.mpt,
    "gpt2": layer_norm.gpt2,
    "llada": diffusion.llada,
    "llada_moe": diffusion.llada_moe,
    "llada2_moe": diffusion.llada2,
    "dream": diffusion.dream,
    "sdar": diffusion.sdar,
    "sdar_moe": diffusion.sdar,
    "modernbert": diffusion.modernbert,
}


def describe(family: str, settings: RawConfig, make: MakeSpec) -> ModelSpec:
    """`settings` is the content of config.json. `make` supplies the fields that it doesn't hold."""
    spec = _READERS[family](settings, make)
    if min(spec.layers, spec.kv_heads, spec.head_dim) < 1 or spec.heads % spec.kv_heads:
        raise ValueError(f"{spec.layers} layers, {spec.heads} heads and {spec.kv_heads} KV heads")
    if spec.mask_token is not None and not 0 <= spec.mask_token < spec.vocab_size:
        raise ValueError(f"the mask token {spec.mask_token} is outside its vocabulary")
    if experts := spec.experts:
        group, left = divmod(experts.count, experts.groups)
        whole_groups = not left and (experts.groups == 1 or group > 1)
        offered = group * min(experts.groups, experts.chosen_groups)
        if not (whole_groups and 0 < experts.chosen <= offered):
            raise ValueError(f"{experts.chosen} of its {experts.count} experts can't be chosen")
    return spec
