"""Models with random weights: published shapes, and ones so tiny that only the server is timed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from affix.engine import Lora
    from affix.engine.models.spec import ModelSpec

SHAPES: dict[str, dict[str, Any]] = {
    "llada-8b": {
        "model_type": "llada",
        "d_model": 4096,
        "n_layers": 32,
        "n_heads": 32,
        "n_kv_heads": 32,
        "mlp_hidden_size": 12288,
        "max_sequence_length": 4096,
        "vocab_size": 126464,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "weight_tying": False,
    },
    "dream-7b": {
        "model_type": "Dream",
        "hidden_size": 3584,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "intermediate_size": 18944,
        "max_position_embeddings": 131072,
        "vocab_size": 152064,
        "rope_theta": 1000000.0,
        "rms_norm_eps": 1e-6,
    },
    "llama-2-7b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "intermediate_size": 11008,
        # Published with 4,096. Random weights have no trained length, and benchmarks go beyond it.
        "max_position_embeddings": 8192,
        "vocab_size": 32000,
        "rms_norm_eps": 1e-5,
    },
    "llama-3-8b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
        "max_position_embeddings": 8192,
        "vocab_size": 128256,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
    },
}

_CONTROLS = ["<|endoftext|>", "<|mask|>"]
_LEARNED_TOKENS = 16000
VOCABULARY = 49152
CONTEXT = 32768
_CHAT_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def shape_folder(name: str, parent: Path, corpus: Iterable[str] = ()) -> Path:
    """Writes a model folder with no weights in it, for `random_weights=True`.

    Its tokenizer is byte-level, with merges learned from `corpus`, so that such text takes about as
    many tokens as under a published vocabulary.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_LEARNED_TOKENS,
        special_tokens=_CONTROLS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)

    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _CONTROLS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {**SHAPES[name], "eos_token_id": 0, "mask_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


_CAUSAL: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
}
WITH_REAL_KV = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 30,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
"""A `shape` with SmolLM2-135M's KV, and a thirtieth of its weights."""
_DIFFUSION: dict[str, Any] = {
    "model_type": "llada",
    "d_model": 64,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 4,
    "mlp_hidden_size": 96,
    "max_sequence_length": CONTEXT,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-5,
    "weight_tying": False,
}


def write_tiny_model(
    folder: Path,
    diffusion: bool = False,
    vocabulary: int = VOCABULARY,
    tokenizer: str = "",
    shape: dict[str, int] | None = None,
) -> Path:
    """Without another model's `tokenizer`, a byte is a token, and the rest are only generated."""
    folder.mkdir(parents=True)
    tokens = {"vocab_size": vocabulary, "eos_token_id": 2, "mask_token_id": 3}
    if tokenizer:
        from transformers import AutoTokenizer

        (published := AutoTokenizer.from_pretrained(tokenizer)).save_pretrained(folder)
        tokens = {"vocab_size": len(published), "eos_token_id": published.eos_token_id}
    else:
        write_byte_tokenizer(folder, vocabulary)
    config = (_DIFFUSION if diffusion else _CAUSAL) | tokens | (shape or {})
    (folder / "config.json").write_text(json.dumps(config))
    _write_weights(folder)
    return folder


def write_byte_tokenizer(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*_CHAT_CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CHAT_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_weights(folder: Path) -> None:
    """Whichever tensors the engine asks for."""
    import torch
    from safetensors.torch import save_file

    from affix.engine.models.checkpoint import inspect_model
    from affix.engine.models.formats.selection import select_formats
    from affix.engine.models.weights import WeightReader

    spec, generator, tensors = inspect_model(folder), torch.Generator().manual_seed(0), {}

    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        # Wide enough that attention is sharp, and so that wrong KV changes an answer.
        tensors[name] = torch.empty(shape).normal_(len(shape) == 1, 0.2, generator=generator)
        return tensors[name].clone()

    formats = select_formats(spec, torch.device("cpu"), torch.float32)
    WeightReader(spec, draw, formats.layers, formats.head).read()
    save_file(tensors, folder / "model.safetensors")


def random_adapter(spec: "ModelSpec", rank: int, folder: Path) -> "Lora":
    """On all seven projections of each layer, as QLoRA trains them."""
    import torch
    from safetensors.torch import save_file

    from affix.engine import inspect_adapter

    names, width = spec.names, spec.hidden_size
    if (len(names.qkv), len(names.up)) != (3, 2) or spec.experts or not spec.uniform_cache:
        raise ValueError(f"this benchmark needs layers like Llama's, which {spec.name} lacks")
    queries, keys, inner = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.mlp_size
    modules = *names.qkv, *names.up, names.out, names.down
    outputs, inputs = (
        (queries, keys, keys, inner, inner, width, width),
        [width] * 5 + [queries, inner],
    )
    tensors = {
        f"base_model.model.{names.layer}.{index}.{module}.lora_{part}.weight": torch.randn(shape)
        / 99
        for index in range(spec.layers)
        for module, rows, columns in zip(modules, outputs, inputs, strict=True)
        for part, shape in (("A", (rank, columns)), ("B", (rows, rank)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return inspect_adapter(folder)
