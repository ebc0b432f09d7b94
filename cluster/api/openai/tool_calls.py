"""Finds tool calls in a model's text as it streams. How the text is cut changes nothing."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is `opener`, then `{"name": ..., arguments_key: {...}}`, then `closer`."""

    opener: str
    """Empty if a call is marked only by starting the message."""
    closer: str
    arguments_key: str


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA3 = CallFormat("", "", "parameters")


@dataclass(frozen=True, slots=True)
class CallDelta:
    index: int
    arguments: str
    name: str | None = None
    """On a call's first delta."""


Event = str | CallDelta

_HEADER = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class _Nesting:
    """The depth of braces in JSON, one character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def scan(self, text: str, until: Collection[int]) -> int | None:
        """Reads up to the first brace that brings the depth into `until`, and returns its end."""
        for end, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self.depth += 1 if character == "{" else -1
                if self.depth in until:
                    return end
        return None


class CallParser:
    """A state machine. Each state takes from `_pending`, and says whether to go on."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self.calls = 0
        self._form = form
        self._names = names
        self._state = self._text if form.opener else self._between
        self._pending = ""
        self._held = ""
        """Text that becomes content unless it turns out to belong to a call."""
        self._json = ""
        self._nesting = _Nesting()
        self._events: list[Event] = []

    def feed(self, text: str, last: bool = False) -> list[Event]:
        self._pending += text
        while self._pending and self._state():
            pass
        if last and (self._json or self._state == self._text or not self.calls):
            self._release(self._json + self._pending)
        events, self._events = self._events, []
        return events

    def _take(self, count: int | None) -> str:
        count = len(self._pending) if count is None else count
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def _release(self, text: str) -> None:
        if self._held or text:
            self._events.append(self._held + text)
        self._held = self._json = ""

    def _hold_space(self) -> None:
        self._held += self._take(len(self._pending) - len(self._pending.lstrip()))

    def _text(self) -> bool:
        opener = self._form.opener
        if not opener:
            self._release(self._take(None))
            return False
        start = self._pending.find(opener)
        before = self._take(start if start >= 0 else _partial_start(self._pending, opener))
        if content := before.rstrip():
            self._release(content)
        self._held += before[len(content) :]
        if start >= 0:
            self._held += self._take(len(opener))
            self._state = self._opening
        return start >= 0

    def _opening(self) -> bool:
        self._hold_space()
        if self._pending.startswith("{"):
            self._nesting = _Nesting()
            self._state = self._header
        elif self._pending:
            self._state = self._text
            self._release("")
        return True

    def _header(self) -> bool:
        end = self._nesting.scan(self._pending, until=(0, 2))
        self._json += self._take(end)
        if end is None:
            return False
        if self._nesting.depth == 0:
            self._whole_object()
        elif (header := _HEADER.fullmatch(self._json)) and header[1] in self._names:
            self._start_call(header[1], "{")
            self._state = self._arguments
        return True

    def _whole_object(self) -> None:
        """An object that didn't start as calls do: its keys may just be in another order."""
        try:
            call = json.loads(self._json)
        except (ValueError, RecursionError):
            call = {}
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict | str):
            if isinstance(arguments, dict):
                arguments = json.dumps(arguments, ensure_ascii=False)
            self._start_call(name, arguments)
            self._state = self._between
        else:
            self._release(self._json)
            self._state = self._text

    def _start_call(self, name: str, arguments: str) -> None:
        self._held = self._json = ""
        self._events.append(CallDelta(self.calls, arguments, name))
        self.calls += 1

    def _arguments(self) -> bool:
        end = self._nesting.scan(self._pending, until=(1,))
        self._events.append(CallDelta(self.calls - 1, self._take(end)))
        if end is not None:
            self._state = self._closing
        return True

    def _closing(self) -> bool:
        end = self._nesting.scan(self._pending, until=(0,))
        self._take(end)
        if end is not None:
            self._state = self._between
        return True

    def _between(self) -> bool:
        """After a call, or where a call without an opener could start."""
        self._hold_space()
        closer = self._form.closer or ";"
        if self.calls:
            self._held = ""
            if self._pending.startswith(closer):
                self._take(len(closer))
                return True
            if closer.startswith(self._pending):
                return False
        self._state = self._text if self._form.opener else self._opening
        return True


def _partial_start(text: str, marker: str) -> int:
    """Where the end of `text` may be the start of `marker`; its length if it can't be."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
