"""Finds the rows in a trace file, and leaves out what people add around them."""

import re
from itertools import chain, islice

from affix.policies.simulator.readers.accesses import KEY_COLUMNS
from affix.policies.simulator.readers.cells import BARE_KEY
from affix.policies.simulator.readers.interface import Reading
from affix.utils import records
from affix.utils.records import Record, Records, column_name
from affix.utils.text import decoded, encoding_of

ID_LINES = "libcachesim-txt"

_TOTAL = re.compile(r"(?:(?:grand|sub)[ -]?)?(?:totals?|sum)\s*:?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(?:\.0+)?")
_ID = re.compile(r"[^\s,;|\[\]{}<>\0-\x1f]+")
_CONTROL = re.compile(r"[\0-\x08\x0e-\x19]")
_SAMPLE_CHARACTERS = 4096
_SAMPLE_ROWS = 30


def rows_in(data: bytes, reading: Reading) -> Records:
    """Under their columns' plain names. Without a header, under their numbers."""
    if records.is_parquet(data):
        return _renamed(records.parquet_records(data))
    text = _text(data)
    if reading.trace_format != ID_LINES and records.is_json(text):
        return _renamed(records.json_records(text))
    return _without_total(_table(text, reading), reading)


def _text(data: bytes) -> str:
    try:
        # Under Latin-1 the ids of any code page stay distinct, which is all that they need.
        text = decoded(data, encoding_of(data, "latin-1")).replace("\ufeff", "").rstrip("\x1a\0")
        if not _CONTROL.search(text, 0, _SAMPLE_CHARACTERS):
            return text
    except ValueError:
        if bytes(4) not in data[:_SAMPLE_CHARACTERS]:
            raise
    raise ValueError(
        "this is binary, and looks like neither Parquet nor oracleGeneral: "
        "convert it to one of them, or name its --trace-format"
    )


def _table(text: str, reading: Reading) -> Records:
    column = reading.key_column
    if reading.trace_format == ID_LINES:
        reading.refuse_key_column("a file of one id a line")
        return _id_lines(text, reading)
    if column and column.isdecimal():
        return _without_header(_numbered(text), column, reading)
    try:
        return records.text_records(text, [column] if column else ["hash_ids", *KEY_COLUMNS])
    except records.NoHeaderError as error:
        if column is None and reading.trace_format is None and _has_an_id_a_line(text):
            return _id_lines(text, reading)
        raise ValueError(
            f"{error}; name the keys' column with --key-column, by its heading or its number"
        ) from None


def _numbered(text: str) -> Records:
    """For a table that may have no header: its columns are "1", "2" and so on."""
    delimiter = max(records.DELIMITERS, key=text[:_SAMPLE_CHARACTERS].count)
    if delimiter not in text[:_SAMPLE_CHARACTERS]:
        text = re.sub(r"(?<=\S) +", delimiter, text)
    for place, cells in records.csv_rows(text, delimiter):
        yield place, {str(number): cell for number, cell in enumerate(cells, 1)}


def _renamed(rows: Records) -> Records:
    for place, row in rows:
        yield place, {column_name(name): value for name, value in row.items()}


def _has_an_id_a_line(text: str) -> bool:
    lines = (row[BARE_KEY] for _, row in _lines(text[:_SAMPLE_CHARACTERS]))
    return all(_ID.fullmatch(line) or _TOTAL.match(line) for line in lines)


def _lines(text: str) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip()) and not line.startswith(("#", "```")):
            yield f"line {number}", {BARE_KEY: line.rstrip(",;").strip('"')}


def _id_lines(text: str, reading: Reading) -> Records:
    reading.note("one id a line")
    for place, row in _without_header(_lines(text), BARE_KEY, reading):
        if not (reading.trace_format or _ID.fullmatch(line := row[BARE_KEY]) or _total(row)):
            raise ValueError(
                f"{place}: {line!r:.40} isn't one id; if it is, say --trace-format {ID_LINES}"
            )
        yield place, row


def _without_header(rows: Records, column: str, reading: Reading) -> Records:
    """Words above a run of numbers are headings, and so is the name of a key's column."""
    head = list(islice(rows, _SAMPLE_ROWS))
    keys = [str(row.get(column, "")) for _, row in head]
    numbers = [bool(_NUMBER.fullmatch(key)) for key in keys]
    headings = numbers.index(True) if True in numbers else 0
    # The last row may be a total.
    if not all(numbers[headings:-1]) or sum(numbers) < max(2, headings):
        headings = int(bool(keys) and column_name(keys[0]) in KEY_COLUMNS)
    if headings:
        reading.note(f"left out {keys[headings - 1]!r:.40} and all above it as headings")
    yield from chain(head[headings:], rows)


def _without_total(rows: Records, reading: Reading) -> Records:
    """Leaves out comments, and a last row like "Total" unless an earlier one has that word."""
    held: tuple[str, Record] | None = None
    earlier = set()
    for place, row in rows:
        if next(iter(row.values())).startswith("# "):
            continue
        if held:
            earlier.add(_total(held[1]))
            yield held
        held = (place, row) if _total(row) else None
        if not held:
            yield place, row
    if held and _total(held[1]) in earlier:
        yield held
    elif held:
        reading.note(f"left out the {_total(held[1])!r} row at {held[0]}")


def _total(row: Record) -> str | None:
    """The label, if the first cell that isn't empty has one."""
    first: str = next(filter(None, row.values()), "")
    return first if _TOTAL.fullmatch(first) else None
