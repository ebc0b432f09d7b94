"""gpt-oss's turns: a row of messages, each with a header that names its channel and recipient."""

import re

from affix.cluster.api.tools.formats import HARMONY
from affix.engine.text.tokenizer import partial_start

ANALYSIS, COMMENTARY, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
END = "<|end|>"
NEXT = f"{END}<|start|>assistant"

BODY = "<|message|>"
# The model may spell a mark out as text, so it takes two to end a message.
_ENDINGS = (f"{END}<|start|>", f"{END}<|channel|>")
_HEADERS = [
    role + channel
    for role in ("", "<|start|>assistant")
    for channel in (ANALYSIS, COMMENTARY, FINAL)
]
_LONGEST_HEADER = 512
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_USUAL = re.compile(
    r"<\|(?:start|channel|constrain)\|>|\b(?:assistant|analysis|commentary|final|json|code)\b"
)


class ChannelSplitter:
    """Analysis is reasoning, and the rest is the answer, with each call's header as in `HARMONY`.

    How the text is cut changes nothing. A header that makes no sense stays in the answer.
    """

    inside = False
    """A call is never a part of the reasoning: it has a message of its own."""

    def __init__(self) -> None:
        self._pending = ""
        self._reasoning: bool | None = None
        """Whether this message is. None in a header."""
        self._begun = {True: False, False: False}
        self._gap = ""

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        self._pending += text
        said = {True: "", False: ""}
        while self._reasoning is not None or self._read_header(last):
            reasoning = bool(self._reasoning)
            ends = [at for each in _ENDINGS if (at := self._pending.find(each)) >= 0]
            if ends or last:
                end = min(ends, default=len(self._pending.removesuffix(END)))
            else:
                end = min(partial_start(self._pending, each) for each in _ENDINGS)
            if end:
                said[reasoning] += self._gap + self._pending[:end]
                self._begun[reasoning], self._gap = True, ""
            self._pending = self._pending[end + len(END) * bool(ends) :]
            if not ends:
                break
            self._reasoning = None
        return said[True], said[False]

    def _read_header(self, last: bool) -> bool:
        """Returns whether a message's text comes next."""
        end = self._pending.find(BODY, 0, _LONGEST_HEADER)
        if end < 0:
            if any(each.startswith(self._pending) for each in _HEADERS):
                return False
            if not last and len(self._pending) < _LONGEST_HEADER:
                return False
            header = self._pending
        else:
            header = self._pending[:end]
        recipient, self._reasoning = _RECIPIENT.search(header), False
        if end >= 0 and not _USUAL.sub("", _RECIPIENT.sub("", header, count=1)).strip():
            self._pending = self._pending[end + len(BODY) :]
            if recipient:
                self._pending = HARMONY.opener + recipient[1] + HARMONY.pieces[1] + self._pending
            else:
                self._reasoning = "analysis" in header
        self._gap = "\n\n" * self._begun[self._reasoning]
        return True
