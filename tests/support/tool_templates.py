"""Tiny models whose chat templates write tool calls and reasoning as published models' do."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import tokenizers

from affix.engine.models.checkpoint import inspect_model
from support.tiny_models import tiny_model

PUBLISHED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
_scratch = tempfile.TemporaryDirectory(prefix="affix-templates-")
_TEMPLATE = """{% if tools %}<|im_start|>system
HINT{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
THOUGHT{{ m.content }}CALLS<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
OPENING{% endif %}"""
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_OPENINGS = {
    "switch": "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    "always": "<think>\n",
}


def _each(call, before="", between="", after=""):
    return (
        f"{{% for call in m.tool_calls %}}{{{{ {before!r} if loop.first else {between!r} }}}}"
        f"{call}{{{{ {after!r} if loop.last }}}}{{% endfor %}}"
    )


_OBJECT = '{"name": "{{ call.function.name }}", "KEY": {{ call.function.arguments | tojson }}}'
_PLAIN = _OBJECT.replace("KEY", "arguments")
_NINE = "{{ raise_exception('ids have nine letters') if call.id | length != 9 }}"
_ONE = "{{ raise_exception('one call at a time') if loop.length > 1 }}"
_PARAMETERS = (
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
)
CALLS = {
    "hermes": _each(f"<tool_call>\n{_PLAIN}\n</tool_call>", between="\n"),
    "llama3": _each(_ONE + _OBJECT.replace("KEY", "parameters")),
    "xml": _each(
        "<tool_call>\n<function={{ call.function.name }}>\n"
        f"{_PARAMETERS}</function>\n</tool_call>",
        between="\n",
    ),
    "mistral list": _each(
        _NINE + _PLAIN[:-1] + ', "id": "{{ call.id }}"}', "[TOOL_CALLS][", ", ", "]"
    ),
    "mistral named": _each(
        _NINE + "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}"
        "[ARGS]{{ call.function.arguments | tojson }}"
    ),
    # These templates ignore calls, and only tell the model how to make one.
    "granite": "",
    "told": "",
}
_HINTS = {"granite": "Answer with <|tool_call|> and a list. ", "told": "Use <tool_call> tags. "}


def tool_model(folder, calls="hermes", tokens=(), special=False, thinks=None, base=None):
    """`tokens` are markers with ids of their own, from 259. `thinks` is `switch` or `always`."""
    shutil.copytree(base or tiny_model("llama", vocab_size=263), folder, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(token, special=special) for token in tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    parts = {"HINT": _HINTS.get(calls, ""), "THOUGHT": _THOUGHT if thinks else ""}
    parts |= {"OPENING": _OPENINGS.get(thinks, ""), "CALLS": CALLS[calls]}
    template = _TEMPLATE
    for name, text in parts.items():
        template = template.replace(name, text)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def tools_in(prompt):
    """Those that one of these templates listed."""
    return json.JSONDecoder().raw_decode(prompt, prompt.index("["))[0]


@cache
def published_model(name, template=None):
    """A published tokenizer over tiny weights, with its own chat template or that file's."""
    spec, made = inspect_model(PUBLISHED[name]), Path(tempfile.mkdtemp(dir=_scratch.name))
    sizes = {"vocab_size": spec.vocab_size, "hidden_size": 16, "num_attention_heads": 2}
    ends = {"eos_token_id": spec.eos_tokens[0], "tie_word_embeddings": True}
    weights = tiny_model("llama", **sizes, **ends, max_position_embeddings=2048)
    own = [*spec.folder.glob("tokenizer*"), *spec.folder.glob("chat_template*")]
    for file in (weights / "config.json", weights / "model.safetensors", *own):
        shutil.copyfile(file, made / file.name)
    if template:
        shutil.copyfile(template, made / "chat_template.jinja")
    return made
