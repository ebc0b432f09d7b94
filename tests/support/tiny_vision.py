"""Tiny checkpoints that read images, and what transformers makes of a conversation with them."""

import io
import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from affix.engine import Engine, Message, Part
from affix.utils.images import data_url
from support.tiny_models import reference_model, tiny_model

VISION_FAMILIES = ("idefics3", "smolvlm", "gemma3", "gemma4", "qwen3_vl", "qwen3_5", "qwen3_5_moe")

_PLACEHOLDER, _OPENER, _CLOSER, _VIDEO = range(259, 263)
_TOKENS = ["<image>", "<boi>", "<eoi>", "<video>", "<fake_token_around_image>", "<global-img>"]
_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TEXT = {"vocab_size": 272, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_TEXT |= {"intermediate_size": 96, "num_hidden_layers": 3, "max_position_embeddings": 4096}
_TEXT |= {"bos_token_id": 256, "eos_token_id": 258, "pad_token_id": 256, "head_dim": 32}
_TEXT |= {"tie_word_embeddings": False}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 4}
_TOWER |= {"num_hidden_layers": 1}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_WINDOWS |= {"sliding_window": 24}  # Shorter than an image.
_QWEN_TOWER = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 16}
_QWEN = {"image_token_id": _PLACEHOLDER, "video_token_id": _VIDEO}
_QWEN |= {"vision_start_token_id": _OPENER, "vision_end_token_id": _CLOSER}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_IDEFICS = {
    "text_config": _TEXT | {"model_type": "llama"},
    "vision_config": _TOWER | {"image_size": 32},
    "image_token_id": _PLACEHOLDER,
    "pad_token_id": 256,
}
_CONFIGS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": {
        "text_config": _TEXT | _WINDOWS | {"query_pre_attn_scalar": 48},
        "vision_config": _TOWER | {"image_size": 48},
        "mm_tokens_per_image": 36,
        "image_token_index": _PLACEHOLDER,
        "boi_token_index": _OPENER,
        "eoi_token_index": _CLOSER,
    },
    "gemma4": {
        "text_config": {
            **_TEXT,
            **_WINDOWS,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_hidden_layers": 4,
            "global_head_dim": 32,
            "num_kv_shared_layers": 1,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 272,
            "use_bidirectional_attention": "vision",
        },
        "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 256},
        "image_token_id": _PLACEHOLDER,
        "boi_token_id": _OPENER,
        "eoi_token_id": _CLOSER,
    },
    "qwen3_vl": {
        "text_config": _TEXT | {"rope_parameters": _ROPE | {"mrope_section": [8, 4, 4]}},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1, 2]},
        **_QWEN,
    },
    "qwen3_5": {
        "text_config": {
            **_TEXT,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 32,
            "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
        },
        "vision_config": _QWEN_TOWER,
        **_QWEN,
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_CONFIGS["qwen3_5_moe"] = _CONFIGS["qwen3_5"] | {
    "text_config": _CONFIGS["qwen3_5"]["text_config"] | _EXPERTS
}
_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_PATCHES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 80 * 80}}
# The names of its processor and image processor, the latter's settings, and its marker.
_PROCESSORS = {
    "idefics3": ("Idefics3", "Idefics3", _TILES, "<image>"),
    "smolvlm": ("SmolVLM", "SmolVLM", _TILES, "<image>"),
    "gemma3": ("Gemma3", "Gemma3", {"size": {"height": 48, "width": 48}}, "<boi>"),
    "gemma4": ("Gemma4", "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, "<image>"),
    **dict.fromkeys(VISION_FAMILIES[4:], ("Qwen3VL", "Qwen2VL", _PATCHES, "<boi><image><eoi>")),
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for item in message.content %}"
    "{{ 'MARKER' if item.type == 'image' else item.text | trim }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def picture(seed, size=(72, 56), mode="RGB"):
    colours = np.random.default_rng(seed).integers(0, 256, (6, 7, 4), np.uint8)
    return Image.fromarray(colours, "RGBA").resize(size).convert(mode)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(seed, size=(72, 56)):
    return saved(picture(seed, size))


def image_part(file, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(file)}, **fields}


@cache
def vision_model(family, **text_config):
    import transformers

    config = _CONFIGS[family] | {"text_config": _CONFIGS[family]["text_config"] | text_config}
    text_only = tiny_model(family, **config, tie_word_embeddings=False)
    folder = shutil.copytree(text_only, text_only.with_name(f"{text_only.name}-vision"))
    _, name, settings, marker = _PROCESSORS[family]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(_TOKENS, special_tokens=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    template = {"chat_template": _TEMPLATE.replace("MARKER", marker)}
    (folder / "chat_template.json").write_text(json.dumps(template))
    getattr(transformers, f"{name}ImageProcessorPil")(**settings).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    return folder


def vision_engine(family, **options):
    return Engine(vision_model(family), **{"dtype": "float32", "device_cache": 2**23} | options)


def layout_of(engine, *content, span=False, **options):
    """A user's message of texts and image files."""
    parts = [Part(c) if isinstance(c, str) else engine.prompts.image(c, span) for c in content]
    return engine.prompts.chat([Message("user", parts)], **options)


@cache
def vision_reference(family):
    return reference_model(vision_model(family))


def reference_inputs(family, *content):
    """By each processor's own parts, since most of them whole need torchvision, for video."""
    import transformers
    from transformers.image_utils import load_image

    folder, (processor, name, _, marker) = vision_model(family), _PROCESSORS[family]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
    items = [
        {"type": "text", "text": c} if isinstance(c, str) else {"type": "image"} for c in content
    ]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": items}],
        chat_template=_TEMPLATE.replace("MARKER", marker),
        add_generation_prompt=True,
        tokenize=False,
    )
    pictures = [load_image(data_url(each)) for each in content if not isinstance(each, str)]
    options = {"return_row_col_info": True} if name in ("Idefics3", "SmolVLM") else {}
    made = dict(images(pictures, return_tensors="pt", **options))
    names = SimpleNamespace(
        image_processor=images,
        image_seq_len=16,
        image_token="<image>",
        boi_token="<boi>",
        eoi_token="<eoi>",
        fake_image_token="<fake_token_around_image>",
        full_image_sequence=f"\n\n<boi>{'<image>' * 36}<eoi>\n\n",
        **dict.fromkeys(("global_image_tag", "global_image_token"), "<global-img>"),
    )
    module = getattr(transformers.models, "qwen3_vl" if name == "Qwen2VL" else family)
    expand = getattr(module, f"{processor}Processor").replace_image_token
    text, *rest = text.split("<boi>" if family == "gemma3" else "<image>")
    text += "".join(expand(names, made, index) + after for index, after in enumerate(rest))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    inputs = {key: value for key, value in made.items() if key.startswith(("pixel", "image"))}
    if not options:
        kinds = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[kinds] = (ids == _PLACEHOLDER).long()
    return inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def reference_answer(family, *content, tokens=8):
    """The prompt's tokens, the greedy answer's, and the logits of those."""
    inputs = reference_inputs(family, *content)
    result = vision_reference(family).generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        eos_token_id=[],
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = result.sequences[0].tolist()
    return ids[:-tokens], ids[-tokens:], torch.cat(result.logits)
