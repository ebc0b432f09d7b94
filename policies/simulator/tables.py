"""Rows from JSON Lines, JSON, CSV and Parquet files, told apart by content."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]
"""Each with its place in the file, like "line 7"."""

# Brackets and commas too, so that a JSON array of rows reads like JSON Lines.
_BETWEEN_OBJECTS = re.compile(r"(?:[\s\[\],\ufeff\x1e]+|(?:#|//|```).*)*")
_TITLE_LINES = 30


def read_rows(data: bytes, telling_columns: Collection[str]) -> Rows:
    """A table's header is the first line that has one of the `telling_columns`."""
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"damaged gzip file: {error}") from None
    if data.startswith(b"PAR1"):
        return _parquet_rows(data)
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("this is a zip archive or a workbook: unpack it, or save it as CSV")
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")
    start = _skip(text, 0)
    if start == len(text) or text[start] == "{":
        return _json_rows(text)
    return _csv_rows(text, telling_columns)


@lru_cache(maxsize=256)
def column_name(label: str) -> str:
    """`Hash IDs`, `hash-ids` and `hashIds` are all `hash_ids`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label).lower()
    return "_".join(re.findall(r"[^\W_]+", words))


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if not encoding.startswith("utf-8"):
            raise ValueError(f"not valid {encoding} text: {error.reason}") from None
        # Some Windows code page. Ids only need to stay distinct, and under Latin-1 they do.
        return data.removeprefix(codecs.BOM_UTF8).decode("latin-1")


def _skip(text: str, position: int) -> int:
    gap = _BETWEEN_OBJECTS.match(text, position)
    return gap.end() if gap else position


def _json_rows(text: str) -> Rows:
    decode = json.JSONDecoder().raw_decode
    line, previous, start = 1, 0, _skip(text, 0)
    while start < len(text):
        line += text.count("\n", previous, start)
        try:
            row, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "too large to read"
            raise ValueError(f"line {line}: not valid JSON ({cause})") from None
        if not isinstance(row, dict):
            raise ValueError(f"line {line}: expected a JSON object, not {row!r:.40}")
        yield f"line {line}", {column_name(name): value for name, value in row.items()}
        previous, start = start, _skip(text, end)


def _csv_rows(text: str, telling_columns: Collection[str]) -> Rows:
    # A long prompt's ids outgrow the default.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text)
    header_line, delimiter, names = _find_header(lines, telling_columns)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"line {header_line + reader.line_num + 1}"
        try:
            cells = [cell.strip().rstrip("\0") for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"{place}: not valid CSV ({error})") from None
        if not any(cells) or cells[0] == "```":
            continue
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
        delimiter = max(",;\t|", key=line.count)
        names = [column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
        if any(name in telling for name in names):
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"line {number}: there are two {twice[0]!r} columns")
            return number, delimiter, names
    raise ValueError(
        "line 1: neither a JSON object nor a CSV header with one of the columns "
        + ", ".join(telling)
    )


def _parquet_rows(data: bytes) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches():
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", {column_name(name): value for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"damaged Parquet file: {error}") from None
