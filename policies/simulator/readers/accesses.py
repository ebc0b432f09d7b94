"""A row for each access: with Affix's own columns, or as libCacheSim has them."""

import struct

from affix.policies.interface import Entry, Key
from affix.policies.simulator.readers import cells
from affix.policies.simulator.readers.interface import Clock, Reading, TraceReader
from affix.policies.simulator.trace import Trace, TraceRequest
from affix.utils.records import Record

_OBJECT_KEYS = ("object", "object_id", "lbn", "lba")
KEY_COLUMNS = ("key", "obj_id", "hash_id", "block_id", *_OBJECT_KEYS, "id")
"""The likeliest first."""
_OBJECT_TIMES = ("time", "clock_time", "timestamp")
_OBJECT_COLUMNS = {"time", "clock_time", "obj_size", "next_access_vtime"}
_OWN_COLUMNS = {"key", "request", "tokens", "parent", "group", "output_length"}
_RECORD = struct.Struct("<IQIq")
_NEVER = (-1, -2, 2**63 - 1)
# Text that is read as a next access, even in UTF-32, is a larger number than this.
_LONGEST_TRACE = 1 << 35
_SAMPLE = 1000


def reader_for_keys(row: Record, reading: Reading) -> type[TraceReader]:
    column = _key_column(row, reading)
    foreign = column in _OBJECT_KEYS or column.isdecimal() or _OBJECT_COLUMNS & row.keys()
    return ObjectReader if foreign and not _OWN_COLUMNS & row.keys() else AccessReader


class _Keys:
    """The key of each row, with a word about any that look wrong."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._column = ""
        self.read: list[Key] = []

    def add(self, row: Record) -> Key:
        column = self._column = self._column or _key_column(row, self._reading)
        key = cells.optional_identifier(row, column)
        if key is None:
            raise ValueError(f"{'column ' if column.isdecimal() else ''}{column} is missing")
        self.read.append(key)
        return key

    def finish(self) -> None:
        reading, keys = self._reading, self.read
        settled = reading.key_column or reading.trace_format or self._column == "key"
        if len(keys) == 1 and not settled:
            raise ValueError(
                f"it would be a single access, to {keys[0]!r:.40}; "
                "if that is meant, say so with --trace-format"
            )
        if self._column != cells.BARE_KEY:
            hint = "" if reading.key_column else " (--key-column overrides)"
            reading.note(f"keys from column {self._column}{hint}")
        words = [key for key in keys if isinstance(key, str) and not key.isdecimal()]
        if words and len(words) <= max(2, len(keys) // 100) and 2 * len(words) < len(keys):
            reading.note(f"{words[0]!r:.40} is read as a key, though most keys are numbers")
        if len(set(keys)) == len(keys):
            reading.note("no key comes twice, so nothing can hit")


class AccessReader(TraceReader):
    """Neighbours with the same `request` are one request."""

    description = "accesses"

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._keys = _Keys(reading)
        self._clock = Clock(reading, "timestamp")
        self._request: Key | None = None
        self._requests: list[tuple[list[Entry], int]] = []
        self._sized = False

    def add(self, row: Record) -> None:
        key = self._keys.add(row)
        request = cells.optional_identifier(row, "request")
        if request is None or request != self._request:
            self._request = request
            self._clock.add(row)
            self._requests.append(([], cells.count(row, "output_length", 0)))
        size = cells.count(row, "size", 1, least=1)
        self._sized |= size > 1
        tokens = cells.count(row, "tokens", size * self.reading.block_tokens, least=1)
        parent, group = (cells.optional_identifier(row, name) for name in ("parent", "group"))
        self._requests[-1][0].append(Entry(key, size, tokens, parent, group))

    def finish(self) -> Trace:
        self._keys.finish()
        if self._sized:
            self.reading.note("size in blocks (--trace-format libcachesim-csv leaves it out)")
        calls = [
            TraceRequest(time, tuple(entries), _chain_length(entries), 0, output)
            for time, (entries, output) in zip(self._clock.seconds(), self._requests, strict=True)
        ]
        return Trace(calls, self.reading.block_tokens)


class ObjectReader(TraceReader):
    """Sizes in bytes say nothing of KV, so each object is one block."""

    description = "libCacheSim's accesses, with one block for each object"

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._keys = _Keys(reading)
        self._clock: Clock | None = None

    def add(self, row: Record) -> None:
        if self._clock is None:
            column = next((name for name in _OBJECT_TIMES if name in row), "time")
            self._clock = Clock(self.reading, column, "s")
        self._keys.add(row)
        self._clock.add(row)

    def finish(self) -> Trace:
        self._keys.finish()
        times, tokens = self._clock.seconds() if self._clock else [], self.reading.block_tokens
        entries = {key: (Entry(key, 1, tokens),) for key in set(self._keys.read)}
        return Trace([*map(TraceRequest, times, map(entries.__getitem__, self._keys.read))], tokens)


def _key_column(row: Record, reading: Reading) -> str:
    if cells.BARE_KEY in row:
        return cells.BARE_KEY
    columns = f"{', '.join(row) or 'nothing':.200}"
    if reading.key_column:
        if reading.key_column not in row:
            raise ValueError(f"there is no column {reading.key_column!r}: it has {columns}")
        return reading.key_column
    column = next((name for name in KEY_COLUMNS if name in row), None)
    if column is None:
        raise ValueError(f"it needs hash_ids, key or --key-column, and has {columns}")
    nested = [name for name, value in row.items() if isinstance(value, list) and value]
    if nested and column != "key" and not reading.trace_format:
        raise ValueError(
            f"with a list under {nested[0]!r}, this may be more than one access to its {column}: "
            "name the keys' column with --key-column"
        )
    return column


def _chain_length(entries: list[Entry]) -> int:
    linked = 1
    while linked < len(entries) and entries[linked].parent == entries[linked - 1].key:
        linked += 1
    return linked if linked > 1 else 0


def is_oracle_general(data: bytes) -> bool:
    """The format has no signature, but each record's next access must lie ahead of it."""
    sample = data[: min(len(data) // _RECORD.size, _SAMPLE) * _RECORD.size]
    upcoming = [record[-1] for record in _RECORD.iter_unpack(sample)]
    return bool(upcoming) and all(
        at in _NEVER or index < at < _LONGEST_TRACE for index, at in enumerate(upcoming)
    )


def read_oracle_general(data: bytes, reading: Reading) -> TraceReader:
    """libCacheSim's binary format: a time, an id, a size and the next access, in 24 bytes."""
    reading.refuse_key_column("oracleGeneral files")
    if spare := len(data) % _RECORD.size:
        raise ValueError(
            f"record {len(data) // _RECORD.size + 1:,} is cut short: "
            f"oracleGeneral has {_RECORD.size} bytes a record, and this one has {spare}"
        )
    reader = ObjectReader(reading)
    reader.description = "oracleGeneral accesses, with one block for each object"
    empty = 0
    for time, key, size, _ in _RECORD.iter_unpack(data):
        if size:
            reader.add({"time": time, cells.BARE_KEY: key})
        else:
            empty += 1
    if empty:
        reading.note(f"left out {empty:,} of size 0, as libCacheSim does")
    return reader
