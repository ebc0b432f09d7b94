"""Prompt builders over each kind of tokenizer, and ways to read their layouts."""

import json
import shutil
import tempfile
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests.layout import Shared
from affix.engine.text.builder import PromptBuilder
from support.tiny_models import FIXTURES

_HUB = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "modernbert": "answerdotai/ModernBERT-base",
}
# The system text moves into the last user turn, and content is trimmed.
_INSTRUCT = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[INST] {% if system and loop.last %}{{ system + '\n\n' }}{% endif %}"
    "{{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Turn markers that aren't flagged special, tools, and reasoning that is cut from history.
_AGENT = (
    "{% if tools %}<Tools>{{ tools | tojson }}{% endif %}{{ note }}"
    "{% for m in messages %}{{ '<Bot>' if m.role == 'assistant' else '<Human>' }}"
    "{{ m.name }}{{ m.content.split('</think>')[-1] }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson(ensure_ascii=true) }}{% endif %}"
    "{{ '<Done>' if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}<Bot>{% endif %}"
)
_scratch = tempfile.TemporaryDirectory(prefix="affix-tokenizers-")


@cache
def builder(name):
    if name in _HUB:
        return PromptBuilder(inspect_model(_HUB[name]))
    if name in ("llada", "dream"):
        return PromptBuilder(inspect_model(str(FIXTURES / f"{name}-tiny")))
    folder = Path(tempfile.mkdtemp(dir=_scratch.name))
    _write_sentencepiece(folder, name)
    causal = {"diffusion": False, "mask_token": None, "eos_tokens": (2,)}
    return PromptBuilder(replace(builder("llada").spec, folder=folder, **causal))


@cache
def reference(name):
    """transformers' own tokenizer."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(builder(name).spec.folder, trust_remote_code=False)


def copy_of_fixture(name, folder):
    return shutil.copytree(FIXTURES / f"{name}-tiny", folder / name, copy_function=shutil.copyfile)


def set_the_date(monkeypatch, *day):
    class Clock(datetime):
        now = staticmethod(lambda: datetime(*day))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)


def text_of(prompts, segments):
    return prompts.tokenizer.decode([token for segment in segments for token in segment.tokens])


def shown(prompts, segments):
    """The text, with each shared segment in braces."""
    texts = [(segment, prompts.tokenizer.decode(segment.tokens)) for segment in segments]
    return "".join(f"{{{text}}}" if isinstance(s, Shared) else text for s, text in texts)


def assert_in_order(layout, packed=True):
    for segments in (layout.prompt, layout.suffix):
        end = 0
        for segment in segments:
            assert len(segment) > 0
            assert segment.position == end if packed else segment.position >= end
            end = segment.position + len(segment)


def _write_sentencepiece(folder, kind):
    """`first` and `always` are Metaspace's schemes; `prepend` is the older normalizer."""
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("<", "s"), ("<s", ">")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*map(chr, range(33, 127)), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    # With the last merge, plain text can reach the start token.
    merges = merges if kind == "agent" else merges[:4]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        scheme = "always" if kind == "always" else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if kind == "agent":
        plain = [AddedToken(text, normalized=False) for text in ("<Human>", "<Done>", "</think>")]
        tokenizer.add_tokens(
            [*plain, AddedToken("<Bot>", normalized=False, lstrip=True, rstrip=True)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["chat_template"] = _AGENT if kind == "agent" else _INSTRUCT
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
