"""A tiny Llama whose files are the same bytes on any machine, with any version of any library.

Cache keys hash those bytes, so a change here makes every pinned KV file and journal miss.
"""

import hashlib
import json
import struct

_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_LAYER = {
    "input_layernorm": [32],
    "post_attention_layernorm": [32],
    **{f"self_attn.{name}_proj": [32, 32] for name in "qo"},
    **{f"self_attn.{name}_proj": [16, 32] for name in "kv"},
    **{f"mlp.{name}_proj": [32, 32] for name in ("gate", "up", "down")},
}
_SHAPES = {
    "model.embed_tokens": [259, 32],
    **{f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in _LAYER.items()},
    "model.norm": [32],
    "lm_head": [259, 32],
}


def write_model(folder):
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|im_end|>",
        "chat_template": _TEMPLATE,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_bytes(_json(_CONFIG))
    (folder / "tokenizer.json").write_bytes(_json(_tokenizer()))
    (folder / "tokenizer_config.json").write_bytes(_json(settings))
    (folder / "model.safetensors").write_bytes(_safetensors())
    return folder


def _json(value):
    return json.dumps(value, separators=(",", ":")).encode()


def _tokenizer():
    """A token for each byte, whose id is its value."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(256)}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": text, "special": True, **flags}
            for id, text in enumerate(_CONTROLS, 256)
        ],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def _safetensors():
    header, data = {}, b""
    for name, shape in _SHAPES.items():
        is_norm = len(shape) == 1
        noise = hashlib.shake_256(name.encode()).digest(shape[0] * (1 if is_norm else shape[1]))
        values = [is_norm + (byte - 128) / 256 for byte in noise]
        start, data = len(data), data + struct.pack(f"<{len(values)}f", *values)
        offsets = [start, len(data)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    described = _json(header)
    described += b" " * (-len(described) % 8)
    return struct.pack("<Q", len(described)) + described + data
