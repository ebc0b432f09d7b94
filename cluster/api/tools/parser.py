"""Finds tool calls in a model's text as it streams. How the text is cut changes nothing."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from affix.cluster.api.tools import xml
from affix.cluster.api.tools.formats import CallFormat
from affix.engine.text.stream import partial_start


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
_NAMED_HEADER = re.compile(r"([^\s\[]+)(?:\[CALL_ID]\w*)?\[ARGS]\s*\{")
_LONGEST_NAMED_HEADER = 256


class _Nesting:
    """The depth of braces in JSON, one character at a time."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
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

    def __init__(self, form: CallFormat, functions: Mapping[str, xml.Schema]) -> None:
        """`functions` are those that may be called, with their parameters."""
        self.calls = 0
        self._form = form
        self._names = functions
        self._openers = [*filter(None, (form.opener, form.other_opener))]
        self._in_list = False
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
        if last and self._state == self._tags and self._whole_tags(self._json + self._pending):
            self._pending = ""
        elif last and (self._json or self._state in (self._text, self._name) or not self.calls):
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
        if not self._openers:
            self._release(self._take(None))
            return False
        found = [(at, each) for each in self._openers if (at := self._pending.find(each)) >= 0]
        doubtful = min(partial_start(self._pending, each) for each in self._openers)
        start, opener = min(found, default=(doubtful, ""))
        before = self._take(start)
        if content := before.rstrip():
            self._release(content)
        self._held += before[len(content) :]
        if opener:
            self._held += self._take(len(opener))
            self._in_list = False
            tagged = {"xml": self._tags, "named": self._name}
            self._state = tagged.get(self._form.style, self._opening)
        return bool(opener)

    def _opening(self) -> bool:
        self._hold_space()
        if self._pending.startswith("{"):
            self._nesting = _Nesting()
            self._state = self._header
        elif self._pending.startswith("[") and self._form.style == "list" and not self._in_list:
            self._held += self._take(1)
            self._in_list = True
        elif self._pending:
            self._state = self._text
            self._release("")
        return True

    def _name(self) -> bool:
        brace = self._pending.find("{", 0, _LONGEST_NAMED_HEADER)
        if brace < 0 and len(self._pending) < _LONGEST_NAMED_HEADER:
            return False
        header = _NAMED_HEADER.fullmatch(self._pending, 0, brace + 1)
        if header and header[1] in self._names:
            self._take(brace + 1)
            self._start_call(header[1], "{")
            self._nesting, self._state = _Nesting(depth=2), self._arguments
        else:
            self._state = self._text
            self._release("")
        return True

    def _tags(self) -> bool:
        """Types are known only once a value is whole, so a call is given in one piece."""
        closer = self._form.closer
        end = self._pending.find(closer)
        self._json += self._take(end if end >= 0 else partial_start(self._pending, closer))
        opening = self._json.lstrip()[: len("<function=")]
        ended = end >= 0 and self._json.rstrip().endswith("</function>")
        if ended and self._whole_tags(self._json):
            self._state = self._between
        elif ended or not "<function=".startswith(opening):
            self._pending, self._state = self._json + self._pending, self._text
            self._release("")
        elif end >= 0:
            self._json += self._take(len(closer))
        else:
            return False
        return True

    def _whole_tags(self, text: str) -> bool:
        if call := xml.read_call(text, self._names):
            self._start_call(call[0], json.dumps(call[1], ensure_ascii=False))
        return call is not None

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
            self._state = self._between if self._form.style == "named" else self._closing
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
        if self._in_list and self._pending:
            mark = self._pending[0]
            self._held, self._in_list = "", mark == ","
            self._take(int(mark in ",]"))
            self._state = self._opening if self._in_list else self._between
            return True
        if self.calls:
            self._held = ""
            if self._pending.startswith(closer):
                self._take(len(closer))
                return True
            if closer.startswith(self._pending):
                return False
        self._state = self._text if self._form.opener else self._opening
        return True
