"""Reads data files: text, and records in JSON, JSON Lines, CSV or Parquet.

Any may be compressed with gzip or Zstandard. The format is told by content. Errors name the
file and the place.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any

from affix.policies.formats.archives import unpacked
from affix.policies.formats.text import decode_text, text_before

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]
"""Each with its place in the file, like "line 7"."""
_Cells = Iterator[tuple[str, list[str]]]

# Brackets and commas too, so that a JSON array of records reads like JSON Lines.
_BETWEEN_OBJECTS = re.compile(r"(?:[\s\[\],\x1a\x1e]+|(?:#|//|```).*)*")
_TITLE_LINES = 30
_DELIMITERS = ",;\t|"


class NoHeaderError(ValueError):
    """No line near the top names a column that was looked for."""


def read_text(path: Path) -> str:
    """Unicode, or else Windows-1252. Lines end in a newline alone."""
    with naming(path):
        return decoded(unpacked(path))


def read_records(path: Path, csv_columns: Collection[str] = ()) -> Records:
    """CSV is read only with `csv_columns`: its header is the first line that has one of them."""
    with naming(path):
        data = unpacked(path)
        if is_parquet(data):
            yield from parquet_records(data)
            return
        text = decoded(data)
        if not csv_columns or is_json(text):
            yield from json_records(text)
        else:
            yield from csv_records(text, csv_columns)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name before a `ValueError`'s message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


@lru_cache(maxsize=256)
def column_name(label: str) -> str:
    """`Hash IDs`, `hash-ids` and `hashIds` are all `hash_ids`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower()
    return "_".join(re.findall(r"[^\W_]+", words))


def is_parquet(data: bytes) -> bool:
    return data.startswith(b"PAR1")


def is_json(text: str) -> bool:
    start = _skip(text, 0)
    return start == len(text) or text[start] == "{"


def decoded(data: bytes, code_page: str = "cp1252") -> str:
    """`code_page` is the encoding of a file that isn't Unicode."""
    try:
        text = decode_text(data, code_page)
    except UnicodeDecodeError as error:
        line = text_before(error).count("\n") + 1
        raise ValueError(
            f"line {line}: byte 0x{error.object[error.start]:02X} isn't valid "
            f"{error.encoding.upper()}: save the file as UTF-8"
        ) from None
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    # Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a\0")


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, position)
    return gap.end() if gap else position


def json_records(text: str) -> Records:
    decode = json.JSONDecoder(strict=False).raw_decode
    line, previous, start = 1, 0, _skip(text, 0)
    # An array is often all on one line.
    items = count(1) if text[:start].rstrip().endswith("[") else None
    while start < len(text):
        line += text.count("\n", previous, start)
        place = f"line {line}, item {next(items)}" if items else f"line {line}"
        try:
            record, end = decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise ValueError(f"{place}: not valid JSON ({cause})") from None
        except (ValueError, RecursionError):
            raise ValueError(f"{place}: not valid JSON (too large to read)") from None
        if not isinstance(record, dict):
            raise ValueError(f"{place}: expected a JSON object, not {record!r:.40}")
        yield place, record
        previous, start = start, _skip(text, end)


def csv_records(text: str, telling_columns: Collection[str]) -> Records:
    """The header is the first line with one of the columns. It is looked for at once."""
    # A long prompt's ids outgrow the default.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text)
    header_line, delimiter, names = _find_header(lines, telling_columns)
    return _under_header(_cells(lines, delimiter, header_line), names, delimiter)


def numbered_records(text: str) -> Records:
    """For a table that may have no header: its columns are "1", "2" and so on."""
    sample = text[:4096]
    delimiter = max(_DELIMITERS, key=sample.count)
    for place, cells in _cells(io.StringIO(text), delimiter if delimiter in sample else " ", 0):
        yield place, {str(number): cell for number, cell in enumerate(cells, 1)}


def _cells(lines: Iterator[str], delimiter: str, lines_before: int) -> _Cells:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"line {lines_before + reader.line_num + 1}"
        try:
            cells = [cell.strip().rstrip("\0") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"{place}: not valid CSV ({error})") from None
        if any(cells) and cells[0] != "```":
            yield place, cells


def _under_header(rows: _Cells, names: list[str], delimiter: str) -> Records:
    for place, cells in rows:
        if column_name(cells[0]) == names[0] and list(map(column_name, cells)) == names:
            continue  # The header again, where files were joined.
        if any(cells[len(names) :]):
            raise ValueError(
                f"{place}: {len(cells)} cells under {len(names)} columns; "
                f"quote any value that has a {delimiter!r} in it"
            )
        yield place, dict(zip(names, cells, strict=False))


def _find_header(lines: Iterator[str], telling: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        delimiter = max(_DELIMITERS, key=line.count)
        names = [column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
        if any(name in telling for name in names):
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"line {number}: there are two {twice[0]!r} columns")
            return number, delimiter, names
    raise NoHeaderError(
        "line 1: neither a JSON object nor a CSV header with one of the columns "
        + ", ".join(telling)
    )


def parquet_records(data: bytes) -> Records:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches():
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"damaged Parquet file: {error}") from None
