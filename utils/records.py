"""Reads data files: text, and records in JSON, JSON Lines, CSV or Parquet.

Any may be compressed with gzip or Zstandard. The format is told by content. Errors name the
file and the place.
"""

import io
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from affix.utils.text import decoded, encoding_of, is_unicode, unpacked

logger = logging.getLogger(__name__)

Record = dict[str, Any]
Records = Iterator[tuple[str, Record]]
"""Each with its place in the file, like "line 7"."""

# Brackets and commas too, so that a JSON array of records reads like JSON Lines.
_BETWEEN_OBJECTS = re.compile(r"(?:[\s\[\],\x1a\x1e\ufeff]+|(?:#|//|```).*)*")
_TITLE_LINES = 30
DELIMITERS = ",;\t|"


class NoHeaderError(ValueError):
    """No line near the top names a column that was looked for."""


def read_text(path: Path) -> str:
    with naming(path):
        return _text(path, unpacked(path))


def read_records(path: Path, csv_columns: Collection[str] = ()) -> Records:
    """CSV is read only with `csv_columns`: its header is the first line that has one of them."""
    with naming(path):
        data = unpacked(path)
        yield from (
            parquet_records(data)
            if is_parquet(data)
            else text_records(_text(path, data), csv_columns)
        )


def _text(path: Path, data: bytes) -> str:
    encoding = encoding_of(data)
    if encoding and not is_unicode(encoding):
        logger.warning("Read %r as %s. If that is wrong, save it as UTF-8.", str(path), encoding)
    return decoded(data, encoding)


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


def text_records(text: str, csv_columns: Collection[str]) -> Records:
    """A missing header is found out at once."""
    return json_records(text) if not csv_columns or is_json(text) else _csv(text, csv_columns)


def is_json(text: str) -> bool:
    start = _skip(text, 0)
    return start == len(text) or text[start] == "{"


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, position)
    return gap.end() if gap else position


def json_records(text: str) -> Records:
    """Not by pyarrow, whose one type to a column rounds 64-bit ids and turns text into dates."""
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
        if items and start == len(text) and "]" not in text[end:]:
            raise ValueError(f"{place}: not valid JSON (the array is cut short after it)")


def _csv(text: str, wanted: Collection[str]) -> Records:
    lines = text.split("\n", _TITLE_LINES)
    for skipped, line in enumerate(lines[:_TITLE_LINES]):
        for delimiter in [each for each in DELIMITERS if each in line] or ",":
            if any(column_name(label) in wanted for label in line.split(delimiter)):
                rows = csv_rows("\n".join(lines[skipped:]), delimiter, 1 + skipped)
                return _under_header(rows, delimiter)
    raise NoHeaderError(
        "line 1: neither a JSON object nor a CSV header with one of the columns "
        + ", ".join(wanted)
    )


def _under_header(rows: Iterator[tuple[str, list[str]]], delimiter: str) -> Records:
    place, labels = next(rows)
    names = list(map(column_name, labels))
    if twice := [name for name, times in Counter(names).items() if name and times > 1]:
        raise ValueError(f"{place}: there are two {twice[0]!r} columns")
    for place, cells in rows:
        if any(cells[len(names) :]):
            raise ValueError(
                f"{place}: {len(cells)} cells under {len(names)} columns; "
                f"quote any value that has a {delimiter!r} in it"
            )
        # The header comes again where files were joined.
        if column_name(cells[0]) != names[0] or list(map(column_name, cells)) != names:
            yield place, dict(zip(names, cells, strict=False))


def csv_rows(text: str, delimiter: str, line: int = 1) -> Iterator[tuple[str, list[str]]]:
    """Each row that isn't blank, as text, with its place."""

    def closed(quoted: re.Match[str]) -> str:
        # pyarrow would take the rows after a stray quote into its cell.
        if quoted[2] is None:
            opened = line + text.count("\n", 0, quoted.start())
            raise ValueError(f"line {opened}: not valid CSV (a quote isn't closed, or doubled)")
        return quoted[1] + '"'

    inside = rf"[^{delimiter}\n]"
    quoted = rf'(?<!{inside}) *+("(?:[^"]++|"")*+)(" *?(?!{inside}))?'
    for cells in _arrow_rows(re.sub(quoted, closed, text.rstrip("\x1a\0")), delimiter):
        if any(stripped := [cell.strip() for cell in cells]) and stripped[0] != "```":
            yield f"line {line}", stripped
        line += 1 + "".join(cells).count("\n")


def _arrow_rows(text: str, delimiter: str) -> Iterator[tuple[str, ...]]:
    from pyarrow import csv

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
        return "skip"

    uneven, data = dict[int, str](), f"{text}\n".encode()
    table = csv.read_csv(
        io.BytesIO(data),
        csv.ReadOptions(use_threads=False, block_size=len(data), autogenerate_column_names=True),
        csv.ParseOptions(
            delimiter=delimiter, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        csv.ConvertOptions(default_column_type="string"),
    )
    even = (row for part in table.to_batches(1024) for row in zip(*part.to_pydict().values()))  # noqa: B905
    for number in range(1, 1 + len(table) + len(uneven)):
        yield next(_arrow_rows(uneven[number], delimiter) if number in uneven else even)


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
