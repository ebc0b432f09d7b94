"""Each supported family's configuration, translated into a `ModelSpec`."""

from collections.abc import Callable
from functools import partial

from affix.engine.errors import ModelError
from affix.engine.models.families import (
    deepseek,
    diffusion,
    gemma4,
    hybrid,
    layer_norm,
    llama,
    vision,
)
from affix.engine.models.families.reading import MakeSpec, RawConfig
from affix.engine.models.spec import ModelSpec

# By model type: the class that its checkpoints name, and what reads their config.
_FAMILIES: dict[str, tuple[str, Callable[[RawConfig, MakeSpec], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "mistral": ("MistralForCausalLM", llama.mistral),
    "mixtral": ("MixtralForCausalLM", llama.mixtral),
    "qwen2": ("Qwen2ForCausalLM", llama.qwen2),
    "qwen3": ("Qwen3ForCausalLM", llama.qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", llama.qwen3_moe),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", vision.qwen3_vl),
    "idefics3": ("Idefics3ForConditionalGeneration", vision.idefics3),
    "smolvlm": ("SmolVLMForConditionalGeneration", vision.idefics3),
    "granite": ("GraniteForCausalLM", llama.granite),
    "granitemoe": ("GraniteMoeForCausalLM", llama.granite_moe),
    "gemma3": ("Gemma3ForConditionalGeneration", llama.gemma3),
    "gemma3_text": ("Gemma3ForCausalLM", llama.gemma3),
    "gemma4": ("Gemma4ForConditionalGeneration", gemma4.gemma4),
    "gemma4_text": ("Gemma4ForCausalLM", gemma4.gemma4),
    "gpt_oss": ("GptOssForCausalLM", llama.gpt_oss),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", deepseek.glm4_moe_lite),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", hybrid.qwen3_5),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", hybrid.qwen3_5),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", hybrid.qwen3_5_moe),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", hybrid.qwen3_5_moe),
    "qwen3_next": ("Qwen3NextForCausalLM", hybrid.qwen3_next),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", hybrid.granite_hybrid),
    "phi3": ("Phi3ForCausalLM", llama.phi3),
    "smollm3": ("SmolLM3ForCausalLM", llama.smollm3),
    "falcon": ("FalconForCausalLM", layer_norm.falcon),
    "mpt": ("MptForCausalLM", layer_norm.mpt),
    "gpt2": ("GPT2LMHeadModel", layer_norm.gpt2),
    "llada": ("LLaDAModelLM", diffusion.llada),
    "llada2_moe": ("LLaDA2MoeModelLM", diffusion.llada2),
    "dream": ("DreamModel", diffusion.dream),
    "sdar": ("SDARForCausalLM", diffusion.sdar),
    "sdar_moe": ("SDARMoeForCausalLM", diffusion.sdar),
    "diffusion_gemma": ("DiffusionGemmaForBlockDiffusion", gemma4.diffusion_gemma),
    "modernbert": ("ModernBertForMaskedLM", diffusion.modernbert),
}
# It is published under dense LLaDA's type.
_LLADA_MOE = ("lladamoemodel", "lladamoemodellm")


def describe(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    """`settings` is the content of config.json. `make` supplies the fields that it doesn't hold."""
    family = str(settings.get("model_type")).lower()
    if family not in _FAMILIES:
        raise ModelError(
            f"model type {settings.get('model_type')!r} is not supported "
            f"(supported: {', '.join(_FAMILIES)})"
        )
    expected, read = _FAMILIES[family]
    architectures = settings.get("architectures") or [expected]
    if family == "llada" and architectures[0].lower() in _LLADA_MOE:
        family, read = "llada_moe", diffusion.llada_moe
    elif expected.lower() not in map(str.lower, architectures):
        raise ModelError(f"the architecture {architectures[0]} is not supported, only {expected}")
    spec = read(settings, partial(make, family=family))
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
