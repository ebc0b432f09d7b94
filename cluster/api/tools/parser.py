"""Finds tool calls in a model's text as it streams. How the text is cut changes nothing.

Only marks and the space around them are dropped. What is malformed comes out as content, or as
arguments that aren't JSON, and ends where the next mark or call begins.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeVar

from affix.cluster.api.tools import gemma, glm, xml
from affix.cluster.api.tools.formats import CallFormat
from affix.engine.text.tokenizer import partial_start


@dataclass(frozen=True, slots=True)
class CallDelta:
    index: int
    arguments: str
    name: str | None = None
    """On a call's first delta."""


Event = str | CallDelta
T = TypeVar("T")
Reading = Generator[None, None, T]
"""Yields whenever it needs more text."""

_LONGEST_HEADER = 512
_HEADER = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_TAIL = re.compile(r'(?:\s*,\s*"(?:id|type)"\s*:\s*"[^"]*")*[\s}\],;]*')
_KEYS = ("name", "arguments", "parameters", "type", "id")
_READERS = {"xml": xml.read_calls, "glm": glm.read_calls, "gemma": gemma.read_calls}


@dataclass(slots=True)
class _JsonLexer:
    """Follows an object, which may be malformed, one character at a time."""

    text: list[str] = field(default_factory=list)
    brackets: list[str] = field(default_factory=list)
    previous: str = ""
    """The last character that wasn't space."""
    in_string: bool = False
    escaped: bool = False
    stray_quote: bool = False
    end: int = 0
    """Where its brackets first balanced."""

    def push(self, character: str) -> None:
        self.text.append(character)
        escaped, self.escaped = self.escaped, character == "\\" and not self.escaped
        if self.end or character.isspace():
            return
        self.stray_quote |= self.previous == '"' and not self.in_string and character not in ":,}]"
        self.previous = character
        if character == '"' and not escaped:
            self.in_string = not self.in_string
        elif not self.in_string and character in "{[":
            self.brackets.append(character)
        elif not self.in_string and character in "}]":
            self.brackets.pop()
            self.end = 0 if self.brackets else len(self.text)

    @property
    def after_item(self) -> bool:
        """An object that began here would follow this one, and not be a value in it."""
        in_list = self.brackets[-1:] == ["["] and not self.in_string
        return self.previous in (",", ";", "}") and not in_list


class CallParser:
    def __init__(self, form: CallFormat, functions: Mapping[str, xml.Schema]) -> None:
        """`functions` are those that may be called, with their parameters."""
        self.calls = 0
        self._form, self._functions = form, functions
        self._openers = [*filter(None, (form.opener, form.other_opener))]
        self._closers = [*filter(None, (form.closer, *form.other_closers))]
        self._marks = [*self._openers, *self._closers]
        self._unread = deque[str]()
        self._ended = self._spoke = self._after_call = False
        self._events: list[Event] = []
        self._reading = self._read()

    def feed(self, text: str, last: bool = False) -> list[Event]:
        self._unread += text
        self._ended = last
        next(self._reading, None)
        events, self._events = self._events, []
        merged: list[Event] = []
        for _, run in groupby(events, lambda each: None if isinstance(each, str) else each.index):
            first, *_ = parts = list(run)
            text = "".join(each if isinstance(each, str) else each.arguments for each in parts)
            merged.append(
                text if isinstance(first, str) else CallDelta(first.index, text, first.name)
            )
        return merged

    def first_opener(self, text: str) -> int:
        """Where a call may be starting in text that isn't finished; its length if nowhere."""
        starts = (text.find(o) if o in text else partial_start(text, o) for o in self._openers)
        return min(starts, default=len(text))

    def last_calls(self, text: str) -> int:
        """Where the calls that the text ends with start; its length if it ends with none."""
        start, ending = len(text), (*self._marks,) if self._form.closer else ("]", "}")
        while text[max(0, start - _LONGEST_HEADER) : start].rstrip().endswith(ending):
            found = max((text.rfind(opener, 0, start) for opener in self._openers), default=-1)
            if found < 0:
                break
            start = found
        return start

    def _read(self) -> Reading[None]:
        style = self._form.style
        tagged, bare = style in _READERS, style == "object" and not any(self._form.around)
        openers = [*self._openers, xml.FUNCTION] if style == "xml" else self._openers
        if not openers:
            yield from self._json_calls("")
        while (yield from self._peek()):
            space = yield from self._take_while(str.isspace)
            if opener := (yield from self._sees(*openers)):
                held = space + self._take(0 if opener == xml.FUNCTION else len(opener))
                yield from self._tagged_calls(held) if tagged else self._json_calls(held)
            elif self._after_call and (closer := (yield from self._sees(*self._closers))):
                self._take(len(closer))
            elif self._after_call and bare and (yield from self._sees_call()):
                yield from self._json_calls(space)
            else:
                self._say(space + self._take(1))

    def _tagged_calls(self, held: str) -> Reading[None]:
        """A value may hold any tag, so only the whole of what follows shows where a call ends."""
        held += yield from self._take_while(str.isspace)
        before, middle, _ = map(str.strip, self._form.pieces)
        if not (yield from self._sees(*(before + name + middle for name in self._functions))):
            opening = yield from self._sees(xml.FUNCTION)
            return self._say(held + self._take(len(opening)))
        while not self._ended:
            yield
        read_calls = _READERS[self._form.style]
        for part in read_calls(held + self._take(len(self._unread)), self._functions):
            if isinstance(part, str):
                self._say(part)
            else:
                self._start_call(part[0], json.dumps(part[1], ensure_ascii=False))

    def _json_calls(self, held: str) -> Reading[None]:
        """`held` is content unless a call follows."""
        held += yield from self._take_while(str.isspace)
        name = None
        if self._form.style == "named":
            header = yield from self._take_while(lambda each: each != "{", _LONGEST_HEADER)
            match = re.fullmatch(_named_header(self._form), header)
            if match and match[1] in self._functions:
                name, held = match[1], held + header
            else:
                self._unread.extendleft(reversed(header))
                return self._say(held)
        elif self._form.opener and (yield from self._peek()) == "[":
            held += self._take(1) + (yield from self._take_while(str.isspace))
        if (yield from self._peek()) != "{":
            return self._say(held)
        while (yield from self._json_call(held, name)):
            held, name = "", None

    def _json_call(self, held: str, name: str | None) -> Reading[bool]:
        """Reads from a brace to the next mark or call. Returns whether it is a call that's next."""
        lexer, sent, quoted_mark, another = _JsonLexer(), 0, 0, False
        if name:
            self._start_call(name, "")
        while character := (yield from self._peek()):
            if (yield from self._sees(*self._marks)):
                if lexer.end or not lexer.in_string:
                    break
                quoted_mark = quoted_mark or len(lexer.text)
            elif character == "{" and (lexer.end or (lexer.after_item and not self._form.closer)):
                another = yield from self._sees_call()
                if another:
                    break
            lexer.push(self._take(1))
            if not name and character == "{" and len(lexer.text) < _LONGEST_HEADER:
                header = _HEADER.fullmatch("".join(lexer.text))
                if header and header[1] in self._functions:
                    name, lexer = header[1], _JsonLexer()
                    lexer.push("{")
                    self._start_call(name, "")
            # The last brace waits too: clients take arguments for whole as soon as they parse.
            if name and not (lexer.end or lexer.stray_quote or quoted_mark):
                self._events.append(CallDelta(self.calls - 1, character))
                sent += 1

        text, end = "".join(lexer.text), lexer.end
        if end and not _is_prose(text[end:]):
            end = 0
        if quoted_mark and not (end and _object(text[:end]) is not None):
            # The string was never closed, so the mark in it was a real one.
            self._unread.extendleft(reversed(text[quoted_mark:]))
            text, end, another = text[:quoted_mark], 0, False
        if name:
            end = end or text.rfind("}", max(sent, lexer.end)) + 1 or len(text)
            self._events.append(CallDelta(self.calls - 1, text[sent:end]))
        elif call := self._whole_call(text, end, cut_off=not character):
            self._start_call(*call)
            end = end or len(text)
        else:
            self._say(held + text)
            return another
        prose = _after_tail(text[end:])
        tail = text[end:].removesuffix(prose)
        self._say(prose, gap=tail[len(tail.rstrip()) :] or " ")
        return another

    def _whole_call(self, text: str, end: int, cut_off: bool) -> tuple[str, str] | None:
        """An object that didn't start as calls do: its keys may just be in another order."""
        call = _object((text[: end - 1] if end else text.rstrip().rstrip(",;")) + "}") or {}
        given = [call[key] for key in ("arguments", "parameters") if key in call]
        name, arguments = call.get("name"), (given[0] if given else None) or {}
        known = isinstance(name, str) and name in self._functions and set(call) <= set(_KEYS)
        if not known or len(given) > 1 or (cut_off and not (end or given)):
            return None
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return str(name), arguments

    def _start_call(self, name: str, arguments: str) -> None:
        self._events.append(CallDelta(self.calls, arguments, name))
        self.calls += 1
        self._after_call = True

    def _say(self, text: str, gap: str = "") -> None:
        """Space after a call stays only where it parts two texts."""
        if self._after_call:
            text = gap + text if self._spoke and text.strip() else text.lstrip()
        if text:
            self._events.append(text)
            self._spoke, self._after_call = True, False

    def _peek(self, ahead: int = 0) -> Reading[str]:
        """Empty past the end."""
        while len(self._unread) <= ahead and not self._ended:
            yield
        return self._unread[ahead] if ahead < len(self._unread) else ""

    def _sees(self, *marks: str, ahead: int = 0) -> Reading[str]:
        """The one that comes next, if any does."""
        for mark in marks:
            for offset, character in enumerate(mark, ahead):
                if (yield from self._peek(offset)) != character:
                    break
            else:
                return mark
        return ""

    def _sees_call(self) -> Reading[bool]:
        if (yield from self._peek()) != "{":
            return False
        ahead = 1
        while ahead < _LONGEST_HEADER and (yield from self._peek(ahead)).isspace():
            ahead += 1
        return bool((yield from self._sees(*map(json.dumps, _KEYS), ahead=ahead)))

    def _take(self, count: int) -> str:
        return "".join([self._unread.popleft() for _ in range(min(count, len(self._unread)))])

    def _take_while(self, wanted: Callable[[str], bool], most: int = -1) -> Reading[str]:
        taken: list[str] = []
        while len(taken) != most and (character := (yield from self._peek())) and wanted(character):
            taken.append(self._unread.popleft())
        return "".join(taken)


def _named_header(form: CallFormat) -> str:
    """The pattern of all that comes before the arguments. Any of its marks may be left out."""
    before, after = (
        "".join(rf"(?:{re.escape(mark)})?\s*" for mark in re.findall(r"[^\s>]+>?", piece))
        for piece in form.pieces[:2]
    )
    return rf"{before}([\w.:-]+)\s*(?:\[CALL_ID]\w*)?{after}"


def _object(text: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        return None


def _after_tail(text: str) -> str:
    """Without the id and the punctuation that may follow a call's arguments."""
    return _TAIL.sub("", text, count=1)


def _is_prose(following: str) -> bool:
    """Or is it the rest of arguments that a stray quote or brace seemed to end?"""
    text = _after_tail(following)
    if text.count("}") > text.count("{") or re.match(r'"[^"]*"\s*:', text):
        return False
    if '"' in text and text.rstrip("], \n;").endswith("}"):
        before, brace, rest = text.partition("{")
        return '"' not in before and _object(brace + rest) is not None
    return text.count('"') % 2 == 0 or following.removesuffix(text)[-1:].isspace()
