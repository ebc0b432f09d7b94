"""How today's families write a turn: small templates of our own, and what a model would say."""

import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import tokenizers

from support.tiny_models import tiny_model
from support.tool_templates import CALLS


class Family(NamedTuple):
    tokens: list[str]
    """Its markers, which aren't flagged as special: some vocabularies leave them so."""
    template: str
    call: Callable
    """The text of a call, from its name and arguments."""
    thought: tuple[str, str] | None
    """What is around the reasoning."""
    ends: tuple[str, str]
    """After an answer, and after calls."""
    turn_marker: str
    before_calls: str = ""
    """If there is text."""
    calls: tuple[str, str, str] = ("", "", "")
    """What comes before, between and after them."""
    answer: str = ""
    preamble: str = "{}"


def _plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def _xml(name, arguments):
    listed = "".join(f"<parameter={k}>\n{_plain(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call>"


def _glm(name, arguments):
    pairs = (
        f"<arg_key>{k}</arg_key><arg_value>{_plain(v)}</arg_value>" for k, v in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _json(shape):
    return lambda name, arguments: shape.replace("F", name).replace("$", json.dumps(arguments))


def wide(text):
    """In the letters of DeepSeek's markers."""
    return text.replace("|", "\uff5c").replace("~", "▁")


_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_THINK = ["<think>", "</think>"]
_CALL = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_TURNS = (
    "{% for m in messages %}"
    "{% set current = 'user' not in messages[loop.index0:] | map(attribute='role') %}"
)

_QWEN = (
    "{{ raise_exception('effort') if reasoning_effort in ['minimal', 'high', 'max'] }}"
    f"{{% if tools %}}<|im_start|>system\n{_TOOLS}<|im_end|>\n{{% endif %}}{_TURNS}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and current %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{{ '\n\n' if m.content and m.tool_calls }}" + CALLS["xml"] + "<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}"
)
_GRANITE = (
    f"<|start_of_role|>system<|end_of_role|>Help.{_TOOLS}<|end_of_text|>\n{_TURNS}"
    "<|start_of_role|>{{ m.role }}<|end_of_role|>"
    "{{ m.content }}{{ '\n' if m.content and m.tool_calls }}"
    + CALLS["hermes"]
    + "<|end_of_text|>\n"
    "{% endfor %}{{ '<|start_of_role|>assistant<|end_of_role|>' if add_generation_prompt }}"
)
_GLM = (
    f"{{{{ '<|system|>' if tools }}}}{_TOOLS}{_TURNS}"
    "{{ '<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>' }}"
    "{% if m.role == 'assistant' %}"
    "{{ '<think>' + m.reasoning_content if current and m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments | items %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>"
    "{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
# One model turn holds the calls, their results and then the text of the calling message.
_GEMMA = (
    "{% macro show(v) %}{% if v is mapping %}{{ '{' }}{% for key, own in v | items %}"
    "{{ key }}:{{ show(own) }}{{ ',' if not loop.last }}{% endfor %}}"
    '{% elif v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is sequence %}[{% for own in v %}{{ show(own) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% if tools or enable_thinking %}<|turn>system\n{{ '<|think|>' if enable_thinking }}"
    f"{_TOOLS}<turn|>\n{{% endif %}}{_TURNS}"
    "{% set own = ['assistant', 'tool'] %}{% if m.role not in own %}<|turn>{{ m.role }}\n"
    "{% elif loop.first or loop.previtem.role not in own %}<|turn>model\n{% endif %}"
    "{% if current and m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{% for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}"
    "{{ show(call.function.arguments) }}<tool_call|>{% endfor %}"
    "{% if m.role == 'tool' %}<|tool_response>{{ show(m.content) }}<tool_response|>"
    "{% else %}{{ m.content }}{% if m.role not in own or loop.last or "
    "loop.nextitem.role not in own %}<turn|>\n{% endif %}{% endif %}{% endfor %}"
    "{{ '<|turn>model\n' if add_generation_prompt and messages[-1].role != 'tool' }}"
)
_HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    f"{_TOOLS}<|end|>{_TURNS}"
    "{% if m.tool_calls %}{{ raise_exception('one or the other') if m.content and m.thinking }}"
    "{% if current and (m.content or m.thinking) %}<|start|>assistant<|channel|>analysis"
    "<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "{% set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name }}"
    "<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
# It ignores tools, moves system messages to the top, and writes a call only without content.
_DEEPSEEK = wide(
    "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'user' %}<|User|>{{ m.content }}"
    "{% elif m.role == 'tool' %}<|tool~output~begin|>{{ m.content }}<|tool~output~end|>"
    "{% elif m.role == 'assistant' %}"
    "{{ '<|Assistant|></think>' if loop.first or loop.previtem.role == 'user' }}"
    "{% if m.content is none and m.tool_calls %}<|tool~calls~begin|>SHAPE{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|end~of~sentence|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role == 'user' %}<|Assistant|>"
    "{{ '<think>' if thinking else '</think>' }}{% endif %}"
)
_DEEPSEEK_MARKERS = (
    "User Assistant end~of~sentence tool~sep tool~calls~begin tool~calls~end tool~call~begin "
    "tool~call~end tool~outputs~begin tool~outputs~end tool~output~begin tool~output~end"
)
_DEEPSEEK_V31 = Family(
    [*_THINK, *(wide(f"<|{word}|>") for word in _DEEPSEEK_MARKERS.split())],
    _DEEPSEEK,
    _json(wide("<|tool~call~begin|>F<|tool~sep|>$<|tool~call~end|>")),
    ("<think>", "</think>"),
    (wide("<|end~of~sentence|>"),) * 2,
    wide("<|Assistant|>"),
    calls=(wide("<|tool~calls~begin|>"), "", wide("<|tool~calls~end|>")),
)
_GEMMA_PAIRS = ("turn", "channel", "tool", "tool_call", "tool_response")
_NEXT = "<|end|><|start|>assistant"

FAMILIES = {
    "qwen3.5": Family(
        [*_THINK, *_CALL],
        _QWEN,
        _xml,
        ("<think>\n", "\n</think>\n\n"),
        ("<|im_end|>",) * 2,
        "<|im_end|>\n<|im_start|>assistant\n",
        "\n\n",
        ("", "\n", ""),
    ),
    "granite4": Family(
        ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", *_CALL],
        _GRANITE,
        _json('<tool_call>\n{"name": "F", "arguments": $}\n</tool_call>'),
        None,
        ("<|end_of_text|>",) * 2,
        "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
        "\n",
        ("", "\n", ""),
    ),
    "glm": Family(
        [
            *(f"<|{role}|>" for role in ("system", "user", "assistant", "observation")),
            *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", *_THINK, *_CALL),
        ],
        _GLM,
        _glm,
        ("<think>", "</think>"),
        ("<|user|>", "<|observation|>"),
        "<|assistant|>",
    ),
    "gemma4": Family(
        ['<|"|>', "<|think|>", *(t for w in _GEMMA_PAIRS for t in (f"<|{w}>", f"<{w}|>"))],
        _GEMMA,
        lambda name, arguments: f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>",
        ("<|channel>thought\n", "\n<channel|>"),
        ("<turn|>", "<|tool_response>"),
        "<turn|>\n<|turn>model\n",
    ),
    "gpt-oss": Family(
        [f"<|{w}|>" for w in ("start", "end", "channel", "message", "constrain", "call", "return")],
        _HARMONY,
        _json("<|channel|>commentary to=functions.F <|constrain|>json<|message|>$"),
        ("<|channel|>analysis<|message|>", _NEXT),
        ("<|return|>", "<|call|>"),
        _NEXT,
        answer="<|channel|>final<|message|>",
        preamble="<|channel|>commentary<|message|>{}" + _NEXT,
    ),
    "deepseek v3.1": _DEEPSEEK_V31,
    "deepseek r1": _DEEPSEEK_V31._replace(
        template=_DEEPSEEK.replace("SHAPE", "```json"),
        call=_json(
            wide("<|tool~call~begin|>function<|tool~sep|>F\n```json\n$\n```<|tool~call~end|>")
        ),
        calls=(_DEEPSEEK_V31.calls[0], "\n", _DEEPSEEK_V31.calls[2]),
    ),
}


def family_model(folder, family, special=False):
    shutil.copytree(tiny_model("llama", vocab_size=280), folder, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(each, special=special) for each in family.tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(family.template)
    return folder


def turn(family, prompt, thought="", text="", calls=()):
    """What the model says after the prompt, without its last token."""
    said = ""
    if thought and family.thought:
        opener, closer = family.thought
        said = opener * (not prompt.rstrip().endswith(opener.strip())) + thought + closer
    if not calls:
        return said + family.answer + text
    before, between, after = family.calls
    said += text and family.preamble.format(text) + family.before_calls
    return said + before + between.join(family.call(*call) for call in calls) + after
