"""From a choice's text to what it says: reasoning, content and calls."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from affix.cluster.api.generation.options import Effort
from affix.cluster.api.tools import harmony
from affix.cluster.api.tools.parser import CallDelta, CallParser
from affix.engine.requests.layout import Layout
from affix.engine.requests.outputs import Output
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.tokenizer import Tokenizer, partial_start

_TAIL_TOKENS = 32


class Tags(NamedTuple):
    opener: str
    closer: str


_THINK, _MISTRAL = Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]")
_GEMMA, CHANNELS = Tags("<|channel>thought", "<channel|>"), Tags(harmony.ANALYSIS, harmony.END)


def thinking_tags(prompts: PromptBuilder, parser: str | None) -> Tags | None:
    """The model's own channel, or those that the named parser reads, or else the template's."""
    template = prompts.chat_template or ""
    if "<|channel|>" in template and "analysis" in template:
        return CHANNELS
    if _GEMMA.closer in template:
        return _GEMMA
    if parser not in (None, "auto"):
        return _MISTRAL if parser == "mistral" else _THINK
    return next((tags for tags in (_THINK, _MISTRAL) if any(tag in template for tag in tags)), None)


def template_efforts(prompts: PromptBuilder, tags: Tags | None) -> dict[str, str]:
    """For each effort, the nearest that the model knows, or of two the higher."""
    efforts: list[str] = [*get_args(Effort)]

    def known(effort: str) -> bool:
        if tags == CHANNELS:  # Its template prints whatever it is given.
            return effort in ("low", "medium", "high")
        if "reasoning_effort" not in (prompts.chat_template or ""):
            return True
        turns, probe = [{"role": "user", "content": "?"}], prompts.tokenizer.template.probe
        return bool(probe(turns, reasoning_effort=effort, enable_thinking=effort != "none"))

    places = [place for place, effort in enumerate(efforts) if known(effort)][::-1]
    return {
        effort: efforts[min(places, key=lambda place: abs(place - own), default=own)]
        for own, effort in enumerate(efforts)
    }


@dataclass(frozen=True, slots=True)
class Thinking:
    """An answer that may begin with reasoning, or whose prompt has `opened` it."""

    tags: Tags
    opened: bool

    @classmethod
    def after(cls, layout: Layout, tags: Tags | None, tokenizer: Tokenizer) -> "Thinking | None":
        if tags is None or not layout.prompt:
            return None
        tail = tokenizer.decode(layout.prompt[-1].tokens[-_TAIL_TOKENS:]).rstrip()
        return None if tail.endswith(tags.closer) else cls(tags, tail.endswith(tags.opener))

    @property
    def readable_in_content(self) -> bool:
        """Whether a client would find it there between two plain tags."""
        return not self.opened and self.tags in (_THINK, _MISTRAL)

    @property
    def stops(self) -> dict[str, Any]:
        """The settings with which stop strings count only in the answer."""
        if self.tags == CHANNELS:  # A content type may come between the two.
            return {"stop_after": (harmony.FINAL.removesuffix(harmony.BODY), harmony.BODY)}
        opener = "" if self.opened else self.tags.opener
        return {"stop_after": (self.tags.closer,), "stop_after_opener": opener}

    def splitter(self, verbatim: bool) -> "ReasoningSplitter | harmony.ChannelSplitter":
        if self.tags == CHANNELS:
            return harmony.ChannelSplitter()
        return ReasoningSplitter(self, verbatim)

    def count_tokens(self, tokens: Sequence[int], tokenizer: Tokenizer) -> int:
        """Of an answer that did reason: those up to its closing tag."""
        closer, recent = self.tags.closer.encode(), b""
        for count, token in enumerate(tokens, 1):
            recent = recent[-len(closer) :] + tokenizer.token_bytes(token)
            if closer in recent:
                return count
        return len(tokens)


class ReasoningSplitter:
    """How the text is cut changes nothing. `verbatim` keeps the tags and the space around them."""

    def __init__(self, thinking: Thinking, verbatim: bool) -> None:
        self._tags, self._verbatim = thinking.tags, verbatim
        self._state: Literal["before", "inside", "after"] = (
            "inside" if thinking.opened else "before"
        )
        self._pending = ""
        self._at_edge = thinking.opened
        """Only space has come since a tag."""

    @property
    def inside(self) -> bool:
        return self._state == "inside"

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        (opener, closer), thought = self._tags, ""
        self._pending += text
        if self._state == "before":
            opening = self._pending.lstrip()
            if opening.startswith(opener):
                thought = self._pass_tag(len(self._pending) - len(opening) + len(opener))
                self._state = "inside"
            elif opener.startswith(opening) and not last:
                return "", ""
            else:
                self._state = "after"
        if self._state == "inside":
            end = self._pending.find(closer)
            certain = end if end >= 0 else None if last else partial_start(self._pending, closer)
            length = len(self._pending[:certain].rstrip())
            thought += self._take(
                len(self._pending) if last and end < 0 and self._verbatim else length
            )
            if end < 0:
                return thought, ""
            thought += self._pass_tag(end - length + len(closer))
            self._state = "after"
        return thought, self._take(len(self._pending))

    def _take(self, count: int) -> str:
        taken, self._pending = self._pending[:count], self._pending[count:]
        if self._at_edge and not self._verbatim:
            taken = taken.lstrip()
        self._at_edge &= not taken
        return taken

    def _pass_tag(self, count: int) -> str:
        tag, self._at_edge = self._take(count), True
        return tag if self._verbatim else ""


ReasoningUse = Literal["apart", "in content", "dropped"]


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


Delta = ReasoningDelta | str | CallDelta


class OutputParser:
    """Reads one choice. A call in its reasoning is a draft, unless the turn ends with it."""

    def __init__(
        self,
        thinking: Thinking | None,
        use: ReasoningUse,
        calls: CallParser | None,
        most_calls: int | None,
    ) -> None:
        self.thinking = thinking
        self.reasoned = False
        self._splitter = thinking and thinking.splitter(verbatim=use == "in content")
        self._use, self._calls, self._most_calls = use, calls, most_calls
        self._held = ""
        """Reasoning, from where a call began in it."""

    @property
    def called(self) -> bool:
        return bool(self._calls and self._calls.calls)

    def read(self, output: Output) -> list[Delta]:
        text, last = output.text, output.finish_reason is not None
        events: list[Delta] = []
        if self._splitter:
            thought, text = self._splitter.feed(text, last)
            if self._calls:
                # SmolLM3 may call a tool and end its turn without closing the reasoning.
                thought = self._held + thought
                end = len(thought)
                if self._splitter.inside and not last:
                    end = self._calls.first_opener(thought)
                elif self._splitter.inside and output.finish_reason == "stop":
                    end = self._calls.last_calls(thought)
                if end < len(thought):
                    end = len(thought[:end].rstrip())
                thought, self._held = thought[:end], thought[end:]
                text += self._held if last else ""
            self.reasoned |= bool(thought)
            if thought and self._use != "dropped":
                events.append(ReasoningDelta(thought) if self._use == "apart" else thought)
        if self._calls is None:
            return [*events, text] if text else events
        return [*events, *filter(self._wanted, self._calls.feed(text, last))]

    def _wanted(self, event: str | CallDelta) -> bool:
        return isinstance(event, str) or self._most_calls is None or event.index < self._most_calls


Kind = Literal["reasoning", "text", "call"]
Change = Literal["open", "grow", "close"]


@dataclass(slots=True)
class OutputBlock:
    """Responses and Messages tell an answer as a row of these, which open, grow and close."""

    index: int
    kind: Kind
    name: str = ""
    """A call's function. Its arguments are the block's text."""
    token: str = field(default_factory=lambda: secrets.token_hex(12))
    """For its ids."""
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class OutputBlocks:
    def __init__(self, parser: OutputParser) -> None:
        self.all: list[OutputBlock] = []
        self._parser = parser

    def changes(self, output: Output) -> Iterator[tuple[Change, OutputBlock]]:
        """A block grows by its last piece."""
        for kind, name, text in map(_described, self._parser.read(output)):
            if name or not self.all or self.all[-1].kind != kind:
                yield from self._close()
                self.all.append(OutputBlock(len(self.all), kind, name))
                yield "open", self.all[-1]
            if text:
                self.all[-1].pieces.append(text)
                yield "grow", self.all[-1]
        if output.finish_reason:
            if not self.all:  # Clients expect something.
                self.all.append(OutputBlock(0, "text"))
                yield "open", self.all[0]
            self.all[-1].cut_off = output.finish_reason == "length"
            yield from self._close()

    def _close(self) -> list[tuple[Change, OutputBlock]]:
        return [("close", block) for block in self.all[-1:]]


def _described(event: Delta) -> tuple[Kind, str, str]:
    if isinstance(event, str):
        return "text", "", event
    if isinstance(event, ReasoningDelta):
        return "reasoning", "", event.text
    return "call", event.name or "", event.arguments
