"""Turns the rows of a file into a trace: Mooncake's, a server's recording, or plain accesses."""

import gc
from pathlib import Path

from affix.policies.formats.records import Record, column_name, naming, read_records
from affix.policies.interface import Entry, Key
from affix.policies.recording import TRACE_FORMAT, TRACE_VERSION
from affix.policies.simulator import cells
from affix.policies.simulator.trace import (
    BLOCK_TOKENS,
    Measured,
    Recording,
    Trace,
    TraceRequest,
    chain,
)

_KEY_COLUMNS = ("key", "obj_id", "hash_id", "block_id", "id")


def read_trace(path: str | Path, block_tokens: int = BLOCK_TOKENS) -> Trace:
    """The first row decides what kind of trace it is. Errors name the file and the line."""
    # Millions of small objects and no cycles: collecting would double the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        reader: _TraceReader | None = None
        # Under Latin-1 the ids of any code page stay distinct, which is all that they need.
        for place, record in read_records(Path(path), ("hash_ids", *_KEY_COLUMNS), "latin-1"):
            row = {column_name(name): value for name, value in record.items()}
            try:
                reader = reader or _reader_for(row)(block_tokens)
                reader.add(row)
            except ValueError as error:
                raise ValueError(f"{path}: {place}: {error}") from None
        with naming(Path(path)):
            if reader is None or not (trace := reader.finish()).calls:
                raise ValueError("there are no requests in it")
        return trace
    finally:
        if collecting:
            gc.enable()


class _TraceReader:
    """Mooncake's rows: a request each, with the ids of its chained prefix blocks."""

    def __init__(self, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.calls: list[TraceRequest] = []

    def add(self, row: Record) -> None:
        entries = chain(cells.identifiers(row, "hash_ids"), self.block_tokens)
        covered = len(entries) * self.block_tokens
        tokens = cells.count(row, "input_length", covered)
        if entries and tokens < covered:
            if tokens < covered - self.block_tokens:
                # The blocks aren't of the size given. Hits stand, and tokens are shared out.
                entries = [entry._replace(cost=tokens // len(entries) or 1) for entry in entries]
            else:
                rest = tokens - covered + self.block_tokens
                entries[-1] = entries[-1]._replace(cost=max(1, rest))
        other, output = max(0, tokens - covered), cells.count(row, "output_length", 0)
        self.calls.append(
            TraceRequest(self.time_of(row), tuple(entries), len(entries), other, output)
        )

    def finish(self) -> Trace:
        return Trace(self.calls, self.block_tokens)

    def time_of(self, row: Record) -> float | None:
        time = cells.seconds(row)
        if self.calls and (time is None) != (self.calls[0].time is None):
            raise ValueError("either every request has a timestamp or none, and this one differs")
        return time


class _Accesses(_TraceReader):
    """A row for each access. Neighbours with the same `request` are one request."""

    def __init__(self, block_tokens: int) -> None:
        super().__init__(block_tokens)
        self._key_column = ""
        self._request: Key | None = None
        self._entries: list[Entry] = []
        self._time: float | None = None
        self._output = 0

    def add(self, row: Record) -> None:
        column = self._key_column = self._key_column or next(c for c in _KEY_COLUMNS if c in row)
        key = cells.optional_identifier(row, column)
        if key is None:
            raise ValueError(f"{column} is missing")
        request = cells.optional_identifier(row, "request")
        if request is None or request != self._request:
            self._close_request()
            self._request, self._time = request, self.time_of(row)
            self._output = cells.count(row, "output_length", 0)
        size = cells.count(row, "size", 1, least=1)
        tokens = cells.count(row, "tokens", size * self.block_tokens, least=1)
        parent, group = (cells.optional_identifier(row, name) for name in ("parent", "group"))
        self._entries.append(Entry(key, size, tokens, parent, group))

    def finish(self) -> Trace:
        self._close_request()
        return super().finish()

    def _close_request(self) -> None:
        entries, self._entries = self._entries, []
        if entries:
            linked = 1
            while linked < len(entries) and entries[linked].parent == entries[linked - 1].key:
                linked += 1
            blocks = linked if linked > 1 else 0
            self.calls.append(TraceRequest(self._time, tuple(entries), blocks, 0, self._output))


class _Recorded(_TraceReader):
    """What `TraceWriter` wrote, perhaps in several runs."""

    def __init__(self, block_tokens: int) -> None:
        super().__init__(block_tokens)
        self.recording: Recording | None = None
        self._lead_ins: dict[Key, Entry] = {}

    def add(self, row: Record) -> None:
        if "format" in row:
            return self._header(row)
        time = cells.seconds(row)
        first_token, duration = cells.number(row, "first_token"), cells.number(row, "duration")
        if time is None or first_token is None or duration is None:
            raise ValueError("timestamp, first_token or duration is missing")
        admitted = cells.number(row, "admitted") or 0.0
        if not admitted <= first_token <= duration:
            raise ValueError("admitted, first_token and duration must be in that order")
        reusable = cells.identifiers(row, "prefix")
        pages = chain(reusable + cells.identifiers(row, "generated"), self.block_tokens)
        entries = (*pages[: len(reusable)], *self._spans(row.get("spans")))
        other = cells.count(row, "input_length") - sum(int(entry.cost) for entry in entries)
        self.calls.append(
            TraceRequest(
                time,
                entries,
                chain=len(reusable),
                other_tokens=max(0, other),
                output_tokens=cells.count(row, "output_length"),
                generated=tuple(pages[len(reusable) :]),
                measured=Measured(admitted / 1000, first_token / 1000, duration / 1000),
                query=row.get("query") is not False,
                replica=None if row.get("replica") is None else cells.count(row, "replica"),
            )
        )

    def finish(self) -> Trace:
        # Requests are written as they end.
        self.calls.sort(key=lambda call: call.time or 0.0)
        if any((call.replica or 0) >= max(len(self.calls), 10_000) for call in self.calls):
            raise ValueError("replicas must be numbered from 0")
        return Trace(self.calls, self.block_tokens, self.recording, self._lead_ins)

    def _header(self, row: Record) -> None:
        if (version := cells.count(row, "version")) != TRACE_VERSION:
            raise ValueError(f"its version is {version}, and this release reads {TRACE_VERSION}")
        page_size = cells.count(row, "page_size", least=1)
        if self.calls and page_size != self.block_tokens:
            raise ValueError("a run with another page size starts here: split the file")
        self.block_tokens = page_size
        self.recording = Recording(
            cells.count(row, "pages", least=1), cells.count(row, "kv_bytes_per_token", least=1)
        )

    def _spans(self, spans: object) -> list[Entry]:
        if not (isinstance(spans, list) and all(isinstance(span, dict) for span in spans)):
            raise ValueError(f"spans must be a list of objects, not {spans!r:.40}")
        return [self._span(span) for span in spans]

    def _span(self, span: Record) -> Entry:
        key = cells.identifier(span.get("id"), "a span's id")
        if (lead_in := cells.optional_identifier(span, "lead_in")) is not None:
            tokens = cells.count(span, "lead_in_tokens", least=1)
            self._lead_ins[key] = Entry(lead_in, self._pages(tokens), tokens)
        pages = self._pages(cells.count(span, "stored", least=1))
        group = cells.optional_identifier(span, "group")
        return Entry(key, pages, cells.count(span, "tokens"), group=group)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)


def _reader_for(row: Record) -> type[_TraceReader]:
    if row.get("format") == TRACE_FORMAT:
        return _Recorded
    if "hash_ids" in row:
        return _TraceReader
    if any(column in row for column in _KEY_COLUMNS):
        return _Accesses
    if "spans" in row:
        raise ValueError('a recorded trace must start with its {"format": ...} line')
    raise ValueError(f"it needs hash_ids or key, and has {', '.join(row) or 'nothing':.100}")
