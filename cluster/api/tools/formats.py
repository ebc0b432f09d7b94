"""The ways in which models write tool calls, and which one a chat template uses."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from affix.engine.text.builder import PromptBuilder
from affix.engine.text.template import PROBE_NAME, PROBE_TOOL

MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+])")
"""What a vocabulary may have one token for."""


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A turn's calls are `opener`, and inside `around`, each `call`, with `between` them.

    The `style` says how a call is read:

    - object: as one JSON object, which holds the name too;
    - named: as a name, and then the arguments in JSON;
    - xml, glm, gemma: by the module of that name, each argument being an `argument`.
    """

    opener: str
    """Empty if a call is marked only by starting the message."""
    call: str
    """With NAME and ARGUMENTS in their places."""
    between: str
    closer: str = ""
    """The mark that ends each call."""
    style: Literal["object", "named", "xml", "glm", "gemma"] = "object"
    around: tuple[str, str] = ("", "")
    argument: str = ""
    """With KEY and VALUE in their places."""
    other_opener: str = ""
    """One that the model also writes."""
    other_closers: tuple[str, ...] = ()
    with_ids: bool = False
    """The model writes an id in each call, and its template takes only ids of nine letters."""
    one_a_turn: bool = False
    """The template refuses a turn with several calls, or writes only the first."""
    in_content: bool = False
    """The template ignores `tool_calls`, or garbles them, so past ones are written as content."""
    tools_in_system: bool = False
    """The template ignores `tools`, so the system message lists them."""
    text_as: Literal["content", "message", "reasoning"] = "content"
    """How a calling turn's text is given. As content, Gemma's would follow the calls' results."""

    @property
    def markers(self) -> list[str]:
        return MARKER.findall(" ".join([self.opener, self.call, self.argument, *self.around]))

    @property
    def pieces(self) -> tuple[str, str, str]:
        """A call's text before its name, between that and the arguments, and after those."""
        before, middle, after = re.split("NAME|ARGUMENTS", self.call)
        return before, middle, after


def _deepseek(words: str) -> str:
    return f"<\uff5ctool▁{words.replace(' ', '▁')}\uff5c>"


_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_BEGIN, _SEP, _END, _ALL_END = map(_deepseek, ("call begin", "sep", "call end", "calls end"))

HERMES = CallFormat(_OPEN, f"\n{_OBJECT}\n{_CLOSE}", f"\n{_OPEN}", _CLOSE)
LLAMA3 = CallFormat("", _OBJECT.replace("arguments", "parameters"), "; ")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", _OBJECT, ", ", around=("[", "]"))
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]", style="named")
GRANITE = replace(
    MISTRAL_LIST,
    opener="<|tool_call|>",
    other_opener=_OPEN,
    other_closers=(_CLOSE,),
    in_content=True,
)
QWEN_XML = replace(
    HERMES,
    call=f"\n<function=NAME>\nARGUMENTS</function>\n{_CLOSE}",
    style="xml",
    argument="<parameter=KEY>\nVALUE\n</parameter>\n",
)
GLM = CallFormat(
    _OPEN,
    f"NAMEARGUMENTS{_CLOSE}",
    _OPEN,
    _CLOSE,
    style="glm",
    argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
)
GEMMA = CallFormat(
    "<|tool_call>",
    "call:NAMEARGUMENTS<tool_call|>",
    "<|tool_call>",
    "<tool_call|>",
    style="gemma",
    argument='KEY:<|"|>VALUE<|"|>',
    text_as="message",
)
HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    "NAME <|constrain|>json<|message|>ARGUMENTS",
    "",
    style="named",
    one_a_turn=True,
)
DEEPSEEK_V31 = CallFormat(
    _deepseek("calls begin"),
    f"{_BEGIN}NAME{_SEP}ARGUMENTS{_END}",
    "",
    _END,
    style="named",
    around=("", _ALL_END),
    other_opener=_BEGIN,
    other_closers=(_ALL_END,),
    in_content=True,
    tools_in_system=True,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    call=f"{_BEGIN}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END}",
    between="\n",
    other_closers=(_ALL_END, f"```{_END}", f"```\n{_END}"),
)

_ID = "probe0id0"
_CALLED = r'\s*\{\s*"name":\s*"called_probe",\s*"arguments":'
_PROBE_AS_WRITTEN = {
    HERMES: _OPEN + _CALLED,
    QWEN_XML: rf"{_OPEN}\s*<function=called_probe>",
    GLM: rf"{_OPEN}called_probe\s*<arg_key>",
    GEMMA: r"<\|tool_call>call:called_probe\{",
    HARMONY: r"to=functions\.called_probe ?<\|(channel|constrain)\|>",
    replace(GRANITE, in_content=False): r"<\|tool_call\|>\s*\[" + _CALLED,
    MISTRAL_LIST: r"\[TOOL_CALLS]\s*\[" + _CALLED,
    MISTRAL_NAMED: r"\[TOOL_CALLS]called_probe\[(ARGS|CALL_ID)]",
    LLAMA3: _CALLED.replace("arguments", "parameters"),
}


def call_format(prompts: PromptBuilder) -> CallFormat | None:
    """Learns the format by having the template write a call. None: it ignores tools, or differs."""
    source, offering = prompts.chat_template or "", _rendered(prompts, calls=0)
    if DEEPSEEK_V31.opener in source:  # Some of these templates can't write a call.
        form = DEEPSEEK_V3 if "```json" in source else DEEPSEEK_V31
        return replace(form, tools_in_system=PROBE_NAME not in offering)
    if PROBE_NAME not in offering:
        return None
    calling = _rendered(prompts, calls=1)
    for form, pattern in _PROBE_AS_WRITTEN.items():
        if re.search(pattern, calling):
            if form == GEMMA and _ends_turn_midway(prompts):
                return replace(form, text_as="reasoning")
            with_ids = form.opener == MISTRAL_LIST.opener and _ID in calling
            one_a_turn = _rendered(prompts, calls=2).count("called_probe") < 2
            return replace(form, with_ids=with_ids, one_a_turn=form.one_a_turn or one_a_turn)
    if "tool_calls" in source:
        return None
    # Such a template only tells the model how to call.
    told = (form for form in (GRANITE, HERMES) if form.opener in offering)
    return next((replace(form, in_content=True) for form in told), None)


def _ends_turn_midway(prompts: PromptBuilder) -> bool:
    """Some of Gemma's templates close a turn between two of its messages, and open no other."""
    markers = prompts.tokenizer.template.markers("user", "assistant", "assistant")
    return markers is not None and markers[2].strip() == "<turn|>"


def _rendered(prompts: PromptBuilder, calls: int) -> str:
    """Empty if the template refuses."""
    function = {"name": "called_probe", "arguments": {"x": 1}}
    call = {"id": _ID, "type": "function", "function": function}
    answer: list[dict[str, Any]] = (
        [{"role": "assistant", "content": "", "tool_calls": [call] * calls}] if calls else []
    )
    turns = [{"role": "user", "content": "Go."}, *answer]
    return prompts.tokenizer.template.probe(turns, tools=[PROBE_TOOL]) or ""
