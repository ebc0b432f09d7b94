"""Models so small that a benchmark times the server around them. Their weights are random."""

import json
from pathlib import Path
from typing import Any

VOCABULARY = 49152
CONTEXT = 32768
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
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


def write_tiny_model(folder: Path, diffusion: bool = False, vocabulary: int = VOCABULARY) -> Path:
    """Each byte of a text is a token. The rest of the vocabulary is there to be generated."""
    folder.mkdir(parents=True)
    _write_tokenizer(folder, vocabulary)
    tokens = {"vocab_size": vocabulary, "eos_token_id": 2, "mask_token_id": 3}
    (folder / "config.json").write_text(json.dumps((_DIFFUSION if diffusion else _CAUSAL) | tokens))
    _write_weights(folder)
    return folder


def _write_tokenizer(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*_CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{number}" for number in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROLS)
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
