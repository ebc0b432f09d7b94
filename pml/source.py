"""Reads a file's bytes as text, however it was saved."""

import codecs
import re

from affix.pml.errors import Place, PMLError
from affix.pml.limits import MAX_CHARACTERS

_SIGNATURES = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DECLARATION = re.compile(rb"""\s*<\?xml[^>]{0,100}?encoding\s*=\s*["']([\w.-]{1,40})["']""")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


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
    encoding = _detect(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise PMLError(
            f"byte 0x{data[error.start]:02X} isn't valid {encoding.upper()}: save the file as "
            'UTF-8, or start it with a line like <?xml version="1.0" encoding="windows-1252"?>',
            _end_of(data[: error.start].decode(encoding, "ignore")),
        ) from None
    except (LookupError, UnicodeError):
        raise PMLError(f"unknown encoding {encoding!r}", Place(1, 1)) from None


def _detect(data: bytes) -> str:
    for signature, encoding in _SIGNATURES:
        if data.startswith(signature):
            return encoding
    if 0 in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    declared = match[1].decode().lower() if (match := _DECLARATION.match(data)) else "utf-8"
    # Editors re-encode a file without touching its declaration, and UTF-8 is no accident.
    if declared.startswith("utf") or (not data.isascii() and _is_utf8(data)):
        return "utf-8"
    return "utf-8" if data.isascii() and not declared.startswith("iso-2022") else declared


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _end_of(text: str) -> Place:
    return Place(text.count("\n") + 1, len(text) - text.rfind("\n"))


def _too_long() -> PMLError:
    return PMLError(f"the PML is longer than the limit of {MAX_CHARACTERS:,} characters")
