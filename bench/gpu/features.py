"""Holds an engine with each kind of layer or input against the CPU's, and then times it.

The models have two layers, with published heads and random weights, as transformers writes them.
"""

import io
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

from affix.bench.common.random_models import random_adapter, write_byte_tokenizer
from affix.bench.gpu.checks import result, worst_row
from affix.bench.gpu.workload import GpuWorkload
from affix.bench.latency.contenders import decode
from affix.engine import Engine, Part, Request
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.models.checkpoint import inspect_model

_TEXT = {"vocab_size": 512, "num_hidden_layers": 2, "num_attention_heads": 16, "eos_token_id": 0}
_TEXT |= {"hidden_size": 1024, "intermediate_size": 1024, "num_key_value_heads": 4}
_TOY = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
_TOY |= {"num_key_value_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TOWER = {"depth": 1, "hidden_size": 64, "num_heads": 2, "deepstack_visual_indexes": [0]}
_MARKERS = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3}


class Feature(NamedTuple):
    family: str
    config: dict[str, Any]
    kv_dtype: str = "auto"
    tolerance: float = 0.08


_FEATURES = {
    "Gated DeltaNet": Feature("qwen3_5_text", {"full_attention_interval": 2}),
    "Mamba-2": Feature(
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "mamba_d_state": 128, "num_local_experts": 0},
    ),
    "latent attention": Feature("deepseek_v3", {"num_key_value_heads": None}),
    # Every expert is chosen, since rounding might change a choice.
    "sinks": Feature("gpt_oss", {"num_local_experts": 4}),
    "an adapter": Feature("llama", {"head_dim": 128}),
    # Inputs that differ by rounding get other codes.
    "int4 KV": Feature("llama", {"head_dim": 128}, "int4", 0.2),
    "an image": Feature("qwen3_vl", {"head_dim": 128}),
}


def measure(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    for name in _FEATURES:
        with tempfile.TemporaryDirectory(prefix="affix-gpu-") as folder:
            yield {"shape": _FEATURES[name].family} | _measure(workload, name, Path(folder))


def _measure(workload: GpuWorkload, name: str, folder: Path) -> dict[str, object]:
    feature, sizes = _FEATURES[name], workload.sizes
    _write_model(feature, folder, workload.toy)
    options: dict[str, Any] = {"kv_dtype": feature.kv_dtype, "device_cache": 1 << 30}
    on_gpu: dict[str, Any] = {"device": workload.device.type, "attention": TritonAttention()}
    overflows = workload.dtype == "float16" and inspect_model(folder).overflows_float16
    dtype = "float32" if overflows else workload.dtype
    with (
        Engine(folder, device="cpu", dtype="float32", **options) as reference,
        Engine(folder, dtype=dtype, speculative_tokens=0, **on_gpu, **options) as engine,
    ):
        text = "".join(map(str, range(sizes.affix)))
        parts = [Part(text[: sizes.block]), Part(text[-sizes.affix :], span=True)]
        if engine.spec.vision:
            Image.effect_noise((16 * sizes.block, 64), 64).save(file := io.BytesIO(), "PNG")
            parts.append(engine.prompts.image(file.getvalue()))
        adapter = random_adapter(engine.spec, 8, folder / "lora") if "adapter" in name else None
        request = Request(engine.prompts.completion([*parts, Part("?")]), adapter=adapter)
        answer = engine.prompts.tokenizer.encode(text[: sizes.block])
        error = worst_row(engine.logits(request, answer).cpu(), reference.logits(request, answer))
        for _ in range(2):  # The first run compiles.
            engine.clear()
            timed = decode(engine, [request], sizes.passes)
    times = {"prefill_ms": 1000 * timed.first_token, "next_token_ms": 1000 * timed.next_token}
    return result(name, error, feature.tolerance) | times


def _write_model(feature: Feature, folder: Path, toy: bool) -> None:
    settings: dict[str, Any] = _TEXT | (_TOY if toy else {}) | feature.config
    # Wide enough that attention is sharp.
    settings["initializer_range"] = 1.2 / settings["hidden_size"] ** 0.5
    loader: Any = transformers.AutoModelForCausalLM
    if feature.family == "qwen3_vl":
        tower = _TOWER | {"out_hidden_size": settings["hidden_size"]}
        settings = {"text_config": settings, "vision_config": tower, **_MARKERS}
        loader = transformers.AutoModelForImageTextToText
        sizes = {"shortest_edge": 32 * 32, "longest_edge": 1 << 20}
        transformers.Qwen2VLImageProcessorPil(patch_size=16, size=sizes).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(feature.family, **settings)
    loader.from_config(config).save_pretrained(folder)
    write_byte_tokenizer(folder, _TEXT["vocab_size"])
