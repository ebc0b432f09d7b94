"""Scans PML into a tree of tags and text.

No XML parser will do, because a `<` or `&` that starts no markup is text.
"""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from affix.pml.errors import Location, PMLError, Remark, brief, suggest
from affix.utils.text import decode_text, text_before

MAX_CHARACTERS = 8 * 2**20
MAX_DEPTH = 64
MAX_TAGS = 20_000
MAX_NAME_LENGTH = 128
MAX_RESERVED_TOKENS = 2**20
"""The sum of a schema's parameter lengths."""

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
NAME = r"[^\W\d][\w.-]*+"
ENTITIES = {"lt": "<", "gt": ">", "amp": "&", "quot": '"', "apos": "'"}
_ATTRIBUTE = re.compile(r"""\s++([^\W\d][\w.:-]*+)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)')""")
_ENTITY = re.compile(r"&(?:(lt|gt|amp|quot|apos)|#([0-9]{1,7})|#x([0-9A-Fa-f]{1,6}));")
_MARKUP = re.compile(rf"<(?:(!--)|(!\[CDATA\[)|(/?)({NAME}))")
_TAG_END = re.compile(r"\s*+(/?)>")
_BAD_ATTRIBUTE = re.compile(
    rf"""\s*+{NAME}\s*+=\s*+(?:["'\u201c\u201d\u2018\u2019]|[^\s<>=]++\s*+>|[^\s<>=]++\s++{NAME}=)"""
)
_DECLARATION = re.compile(r"\s*+<\?xml\s[^>]*+>")
_SPACE = re.compile(r"\s*+")
_REST_OF_TAG = re.compile(r"(?:\s[^<>]{0,1000}+|/?)>")
_NAMES_COMPARED = 2_000
_LIKENESS = 0.8


def decode(source: str | bytes) -> str:
    """The text of a PML file, with no byte-order mark and `\\n` for line ends."""
    if len(source) > MAX_CHARACTERS * (1 if isinstance(source, str) else 4):
        raise _too_long()
    text = source if isinstance(source, str) else _decode_bytes(source)
    if len(text) > MAX_CHARACTERS:
        raise _too_long()
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if match := _NOT_TEXT.search(text):
        raise PMLError(f"U+{ord(match[0]):04X} isn't text", _end_of(text[: match.start()]))
    return text


def _decode_bytes(data: bytes) -> str:
    try:
        return decode_text(data, xml=True)
    except UnicodeDecodeError as error:
        raise PMLError(
            f"byte 0x{error.object[error.start]:02X} isn't valid {error.encoding.upper()}: save "
            "the file as UTF-8, or name its encoding in a first line like "
            '<?xml version="1.0" encoding="windows-1252"?>',
            _end_of(text_before(error)),
        ) from None


def _end_of(text: str) -> Location:
    return Location(text.count("\n") + 1, len(text) - text.rfind("\n"))


def _too_long() -> PMLError:
    return PMLError(f"the PML is longer than the limit of {MAX_CHARACTERS:,} characters")


class Verbatim(str):
    """Text that the whitespace rules leave alone, such as a space written as `&#32;`."""


@dataclass(slots=True)
class Element:
    tag: str
    attributes: dict[str, str]
    place: Location
    children: list["Element | str"] = field(default_factory=list)
    warnings: list[Remark] = field(default_factory=list)
    """The root has those of the whole text."""

    def error(self, reason: str) -> PMLError:
        return PMLError(reason, self.place)

    def allow(self, *names: str) -> None:
        for name in self.attributes:
            if name not in names:
                raise self.error(
                    f"<{self.tag}> has no attribute {brief(name)!r}{suggest(name, names)}"
                )

    def require(self, name: str) -> str:
        if name not in self.attributes:
            raise self.error(
                f'<{self.tag}> needs {name}="…"; if it is meant as text, write &lt;{self.tag}>'
            )
        return self.attributes[name]

    def require_empty(self) -> None:
        if any(not isinstance(child, str) or child.strip() for child in self.children):
            raise self.error(f"<{self.tag}> can't hold anything: write <{self.tag} …/>")


def scan(text: str, root: str, tags: Collection[str] | None) -> Element:
    """Reads one `root` element. Inside it only `tags` are tags, or if None, all that look so."""
    return _Scanner(text, tags).document(root)


class _Scanner:
    def __init__(self, text: str, known: Collection[str] | None) -> None:
        self._text = text
        self._known = known
        self._near_misses = NearMisses(known or ())
        self._at = 0
        self._tags = 0
        self._counted, self._line, self._line_start = 0, 1, 0

    def document(self, name: str) -> Element:
        if declaration := _DECLARATION.match(self._text):
            self._at = declaration.end()
        self._skip_comments()
        match = _MARKUP.match(self._text, self._at)
        opened = self._open(match) if match and match[4] == name and not match[3] else None
        if opened is None:
            found = brief(self._text[self._at : self._at + 200].partition("\n")[0])
            raise self._error(f"expected <{name} …>, found {repr(found) if found else 'nothing'}")
        root, empty = opened
        if not empty:
            self._fill(root)
        self._skip_comments()
        if self._at < len(self._text):
            raise self._error(f"only comments may follow </{name}>")
        return root

    def _fill(self, root: Element) -> None:
        stack, search_from = [root], self._at
        while stack:
            parent = stack[-1]
            match = _MARKUP.search(self._text, search_from)
            if match is None:
                raise parent.error(f"<{brief(parent.tag)}> is never closed")
            before = slice(self._at, match.start())
            if (found := self._markup(match, stack)) is None:
                search_from = match.end()
                continue
            parent.children += [*_unescape(self._text[before]), *found]
            search_from = self._at

    def _markup(self, match: re.Match[str], stack: list[Element]) -> list[Element | str] | None:
        """Reads past the markup and returns what it adds to its parent; None if it is text."""
        comment, cdata, closing, name = match.groups()
        if comment:
            self._section(match, "-->")
            return []
        if cdata:
            return [self._section(match, "]]>")]
        if self._known is not None and name not in self._known:
            if reason := self._near_misses.warning(name, self._text, match.end()):
                stack[0].warnings.append(Remark(reason, self._place(match.start())))
            return None
        if closing:
            return [] if self._close(match, stack) else None
        if (opened := self._open(match)) is None:
            return None
        element, empty = opened
        if len(stack) >= MAX_DEPTH:
            raise element.error(f"tags nest deeper than the limit of {MAX_DEPTH}")
        if not empty:
            stack.append(element)
        return [element]

    def _open(self, match: re.Match[str]) -> tuple[Element, bool] | None:
        name, at = match[4], match.end()
        attributes: dict[str, str] = {}
        while attribute := _ATTRIBUTE.match(self._text, at):
            if attribute[1] in attributes:
                raise self._error(f"{brief(attribute[1])!r} is given twice", attribute.start(1))
            attributes[attribute[1]] = "".join(_unescape(attribute[2] or attribute[3] or ""))
            at = attribute.end()
        end = _TAG_END.match(self._text, at)
        if end is None:
            if attributes or _BAD_ATTRIBUTE.match(self._text, at):
                raise self._error(
                    f'malformed <{brief(name)}> tag: expected name="value" in straight quotes, '
                    "> or />",
                    self._after_space(at),
                )
            return None
        self._tags += 1
        if self._tags > MAX_TAGS:
            raise self._error(f"more tags than the limit of {MAX_TAGS:,}", match.start())
        self._at = end.end()
        return Element(name, attributes, self._place(match.start())), bool(end[1])

    def _close(self, match: re.Match[str], stack: list[Element]) -> bool:
        end = _TAG_END.match(self._text, match.end())
        if end is None or end[1]:
            return False
        element = stack.pop()
        if element.tag != match[4]:
            raise self._error(
                f"found </{brief(match[4])}>, but the <{brief(element.tag)}> at line "
                f"{element.place.line}, column {element.place.column} is still open",
                match.start(),
            )
        self._at = end.end()
        return True

    def _section(self, match: re.Match[str], closer: str) -> str:
        end = self._text.find(closer, match.end())
        if end < 0:
            raise self._error(f"{match[0]} is never closed by {closer}", match.start())
        self._at = end + len(closer)
        return self._text[match.end() : end]

    def _skip_comments(self) -> None:
        self._at = self._after_space(self._at)
        while (match := _MARKUP.match(self._text, self._at)) and match[1]:
            self._section(match, "-->")
            self._at = self._after_space(self._at)
        if self._text[self._at : self._at + 9].upper().startswith(("<!DOCTYPE", "<!ENTITY")):
            raise self._error("DTDs are not allowed: remove the <!DOCTYPE …>")

    def _after_space(self, at: int) -> int:
        match = _SPACE.match(self._text, at)
        return match.end() if match else at

    def _error(self, reason: str, at: int | None = None) -> PMLError:
        return PMLError(reason, self._place(self._at if at is None else at))

    def _place(self, at: int) -> Location:
        """Offsets only ever rise, so each line end is counted once."""
        if lines := self._text.count("\n", self._counted, at):
            self._line += lines
            self._line_start = self._text.rfind("\n", self._counted, at) + 1
        self._counted = at
        return Location(self._line, at - self._line_start + 1)


def _unescape(text: str) -> list[str]:
    pieces: list[str] = []
    at = 0
    for match in _ENTITY.finditer(text):
        name, decimal, hexadecimal = match.groups()
        code = ord(ENTITIES[name]) if name else int(decimal or hexadecimal, 10 if decimal else 16)
        if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            continue
        letter = chr(code)
        pieces += [
            text[at : match.start()],
            Verbatim(letter) if letter.isspace() or not code else letter,
        ]
        at = match.end()
    return [*pieces, text[at:]]


class NearMisses:
    def __init__(self, tags: Collection[str]) -> None:
        self._tags = sorted(tags)
        self._seen: set[str] = set()

    def warning(self, name: str, text: str, name_end: int) -> str | None:
        """For `<name` in the text, at most once for each name."""
        if name in self._seen or len(self._seen) >= _NAMES_COMPARED:
            return None
        if not _REST_OF_TAG.match(text, name_end):
            return None
        self._seen.add(name)
        for tag in difflib.get_close_matches(brief(name).lower(), self._tags, 1, _LIKENESS):
            return f"<{name}> isn't a PML tag, so it is kept as text; did you mean <{tag}>?"
        return None
