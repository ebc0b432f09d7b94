"""A model's reasoning: how it is marked, and where an answer's ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from affix.engine.requests.layout import Layout
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.stream import partial_start
from affix.engine.text.tokenizer import Tokenizer

_TAIL_TOKENS = 32


class Tags(NamedTuple):
    opener: str
    closer: str


_THINK, _MISTRAL = Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]")


def thinking_tags(prompts: PromptBuilder, parser: str | None) -> Tags | None:
    """Those that the named parser reads, or else those that the chat template knows."""
    if parser not in (None, "auto"):
        return _MISTRAL if parser == "mistral" else _THINK
    template = prompts.chat_template or ""
    return next((tags for tags in (_THINK, _MISTRAL) if any(tag in template for tag in tags)), None)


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
