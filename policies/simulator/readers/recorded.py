"""What `affix serve --record-trace` wrote, perhaps in several runs."""

from affix.policies.interface import Entry, Key
from affix.policies.recording import TRACE_VERSION
from affix.policies.simulator.readers import cells
from affix.policies.simulator.readers.interface import Reading, TraceReader
from affix.policies.simulator.trace import RecordedTimes, Recording, Trace, TraceRequest, chain
from affix.utils.records import Record


class RecordingReader(TraceReader):
    description = "a server's recording"

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        reading.refuse_key_column("a recording")
        if reading.time_unit not in (None, "ms"):
            raise ValueError("--time-unit doesn't apply to a recording, which is in milliseconds")
        self._calls: list[TraceRequest] = []
        self._page_size = 0
        self._recording: Recording | None = None
        self._lead_ins: dict[Key, Entry] = {}

    def add(self, row: Record) -> None:
        if "format" in row:
            return self._header(row)
        if self._recording is None:
            raise ValueError('a recorded trace must start with its {"format": ...} line')
        time = cells.number(row, "timestamp")
        first_token, duration = cells.number(row, "first_token"), cells.number(row, "duration")
        if time is None or first_token is None or duration is None:
            raise ValueError("timestamp, first_token or duration is missing")
        admitted = cells.number(row, "admitted") or 0.0
        if not admitted <= first_token <= duration:
            raise ValueError("admitted, first_token and duration must be in that order")
        reusable = cells.identifiers(row, "prefix")
        pages = chain(reusable + cells.identifiers(row, "generated"), self._page_size)
        entries = (*pages[: len(reusable)], *self._spans(row.get("spans")))
        other = cells.count(row, "input_length") - sum(int(entry.cost) for entry in entries)
        self._calls.append(
            TraceRequest(
                time / 1000,
                entries,
                chain=len(reusable),
                other_tokens=max(0, other),
                output_tokens=cells.count(row, "output_length"),
                generated=tuple(pages[len(reusable) :]),
                measured=RecordedTimes(admitted / 1000, first_token / 1000, duration / 1000),
                query=row.get("query") is not False,
                replica=None if row.get("replica") is None else cells.count(row, "replica"),
            )
        )

    def finish(self) -> Trace:
        # Requests are written as they end.
        self._calls.sort(key=lambda call: call.time or 0.0)
        if any((call.replica or 0) >= max(len(self._calls), 10_000) for call in self._calls):
            raise ValueError("replicas must be numbered from 0")
        return Trace(self._calls, self._page_size, self._recording, self._lead_ins)

    def _header(self, row: Record) -> None:
        if (version := cells.count(row, "version")) != TRACE_VERSION:
            raise ValueError(f"its version is {version}, and this release reads {TRACE_VERSION}")
        page_size = cells.count(row, "page_size", least=1)
        if self._calls and page_size != self._page_size:
            raise ValueError("a run with another page size starts here: split the file")
        self._page_size = page_size
        self._recording = Recording(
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
        return -(-tokens // self._page_size)
