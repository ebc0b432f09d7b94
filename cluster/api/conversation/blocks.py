"""An answer as a row of blocks that open, grow and close, as Responses and Messages tell it."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from affix.cluster.api.conversation.events import AnswerReader, Event, Thought
from affix.engine.requests.outputs import Output

Kind = Literal["reasoning", "text", "call"]
Change = Literal["open", "grow", "close"]


@dataclass(slots=True)
class Block:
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


class Blocks:
    def __init__(self, reader: AnswerReader) -> None:
        self.all: list[Block] = []
        self._reader = reader

    def changes(self, output: Output) -> Iterator[tuple[Change, Block]]:
        """A block grows by its last piece."""
        for kind, name, text in map(_described, self._reader.read(output)):
            if name or not self.all or self.all[-1].kind != kind:
                yield from self._close()
                self.all.append(Block(len(self.all), kind, name))
                yield "open", self.all[-1]
            if text:
                self.all[-1].pieces.append(text)
                yield "grow", self.all[-1]
        if output.finish_reason:
            if not self.all:  # Clients expect something.
                self.all.append(Block(0, "text"))
                yield "open", self.all[0]
            self.all[-1].cut_off = output.finish_reason == "length"
            yield from self._close()

    def _close(self) -> list[tuple[Change, Block]]:
        return [("close", block) for block in self.all[-1:]]


def _described(event: Event) -> tuple[Kind, str, str]:
    if isinstance(event, str):
        return "text", "", event
    if isinstance(event, Thought):
        return "reasoning", "", event.text
    return "call", event.name or "", event.arguments
