"""The ways in which models write tool calls, and which one a chat template uses."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from affix.engine.text.builder import PromptBuilder
from affix.engine.text.template import PROBE_NAME, PROBE_TOOL


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call lies between `opener` and `closer`. By `style`, it is:

    - object: `{"name": ..., arguments_key: {...}}`;
    - list: one of those in a JSON list, which holds them all;
    - named: `NAME[ARGS]{...}`, perhaps with `[CALL_ID]ID` after the name;
    - xml: `<function=NAME>`, with a `<parameter=KEY>` for each argument.
    """

    opener: str
    """Empty if a call is marked only by starting the message."""
    closer: str = ""
    arguments_key: str = "arguments"
    style: Literal["object", "list", "named", "xml"] = "object"
    other_opener: str = ""
    """One that the model also writes."""
    with_ids: bool = False
    """The model writes an id in each call, and its template takes only ids of nine letters."""
    one_a_turn: bool = False
    """The template refuses a turn with several calls."""
    in_content: bool = False
    """The template ignores `tool_calls`, so past ones are written into the content."""

    @property
    def markers(self) -> list[str]:
        named = ("[ARGS]", "[CALL_ID]") if self.style == "named" else ()
        return [*filter(None, (self.opener, self.closer)), *named]


HERMES = CallFormat("<tool_call>", "</tool_call>")
LLAMA3 = CallFormat("", arguments_key="parameters")
QWEN_XML = CallFormat("<tool_call>", "</tool_call>", style="xml")
GRANITE = CallFormat("<|tool_call|>", style="list", other_opener="<tool_call>", in_content=True)
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", style="list")
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", style="named")

_ID = "probe0id0"
_OBJECT = r'\s*\{\s*"name":\s*"called_probe",\s*"KEY":'
_AFTER_OPENER = {
    HERMES: _OBJECT,
    QWEN_XML: r"\s*<function=called_probe>",
    replace(GRANITE, in_content=False): r"\s*\[" + _OBJECT,
    MISTRAL_LIST: r"\s*\[" + _OBJECT,
    MISTRAL_NAMED: r"called_probe\[(ARGS|CALL_ID)]",
    LLAMA3: _OBJECT,
}


def call_format(prompts: PromptBuilder) -> CallFormat | None:
    """Learns the format by having the template write a call. None: it ignores tools, or differs."""
    offering = _rendered(prompts, calls=0)
    if PROBE_NAME not in offering:
        return None
    calling = _rendered(prompts, calls=1)
    for form, pattern in _AFTER_OPENER.items():
        if re.search(re.escape(form.opener) + pattern.replace("KEY", form.arguments_key), calling):
            with_ids = form.opener == MISTRAL_LIST.opener and _ID in calling
            return replace(form, with_ids=with_ids, one_a_turn=not _rendered(prompts, calls=2))
    if "tool_calls" in (prompts.chat_template or ""):
        return None
    # Such a template only tells the model how to call.
    told = (form for form in (GRANITE, HERMES) if form.opener in offering)
    return next((replace(form, in_content=True) for form in told), None)


def _rendered(prompts: PromptBuilder, calls: int) -> str:
    """Empty if the template refuses."""
    function = {"name": "called_probe", "arguments": {"x": 1}}
    call = {"id": _ID, "type": "function", "function": function}
    answer: list[dict[str, Any]] = (
        [{"role": "assistant", "content": "", "tool_calls": [call] * calls}] if calls else []
    )
    turns = [{"role": "user", "content": "Go."}, *answer]
    return prompts.tokenizer.template.probe(turns, tools=[PROBE_TOOL]) or ""
