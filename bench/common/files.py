"""Reads data files however they were saved."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z.
_BETWEEN_RECORDS = re.compile("[\\s,\ufeff\x1a]*")


def read_text(path: Path) -> str:
    """UTF-8, 16 or 32, or else Windows-1252, gzipped or not. Lines end in a newline alone."""
    data = path.read_bytes()
    try:
        text = _decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise ValueError(f"{path} can't be read as text: {error}") from error
    return re.sub("\r+\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects in a JSON, JSON Lines or Parquet file, each with its place for error messages."""
    for place, record in _parquet_rows(path) if path.suffix == ".parquet" else _json_values(path):
        if not isinstance(record, dict):
            raise ValueError(f"{path}, {place}: expected a JSON object, not {record!r:.40}")
        yield place, record


def _decode(data: bytes) -> str:
    for marks, encoding in _MARKED_ENCODINGS:
        if data.startswith(marks):
            return data.decode(encoding)
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    text, decoder = read_text(path), json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from error
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    from pyarrow import parquet

    for number, row in enumerate(parquet.read_table(path).to_pylist(), start=1):
        yield f"row {number}", row
