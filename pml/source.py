"""The source of one schema or prompt: its limits, and its bytes as text."""

import re

from affix.pml.errors import Location, PMLError
from affix.utils.text import decode_text, text_before

MAX_CHARACTERS = 8 * 2**20
MAX_DEPTH = 64
MAX_TAGS = 20_000
MAX_NAME_LENGTH = 128
MAX_RESERVED_TOKENS = 2**20
"""The sum of a schema's parameter lengths."""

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
