"""A workload, whatever it was read or generated from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import NamedTuple

from affix.policies.interface import Entry, Key

BLOCK_TOKENS = 512
"""The block of a Mooncake trace, and of the generators."""


class RecordedTimes(NamedTuple):
    """What a recording server saw, in seconds from the call's time."""

    admitted: float
    first_token: float
    last_token: float


class TraceRequest(NamedTuple):
    """One request. Each entry's `cost` is its number of tokens."""

    time: float | None
    """Seconds. Without times, a request arrives when the one before it has finished."""
    entries: tuple[Entry, ...]
    chain: int = 0
    """How many of the first entries are blocks of an exact prefix. The rest are spans."""
    other_tokens: int = 0
    """Prompt tokens in no entry, which are always computed."""
    output_tokens: int = 0
    generated: tuple[Entry, ...] = ()
    """Prefix blocks that its output leaves in the cache."""
    measured: RecordedTimes | None = None
    query: bool = True
    """False for what takes room but counts in no rate, like a warm-up."""
    replica: int | None = None
    """The one that served it, if that was recorded."""
    queued: float = 0.0
    """How many seconds before `time` it arrived."""


@dataclass(frozen=True, slots=True)
class Recording:
    """What the server that recorded a trace had on each device."""

    pages: int
    kv_bytes_per_token: int


@dataclass(frozen=True, slots=True)
class Trace:
    calls: list[TraceRequest]
    block_tokens: int = BLOCK_TOKENS
    """The tokens in one unit of size and capacity."""
    recording: Recording | None = None
    lead_ins: Mapping[Key, Entry] = field(default_factory=dict)
    """What a device must also hold while it computes each of these spans."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """How its file was read: the format, and then each thing that was assumed or left out."""

    @property
    def accesses(self) -> int:
        return sum(len(call.entries) for call in self.calls)

    @property
    def footprint(self) -> int:
        """The capacity that would hold everything."""
        return sum({e.key: e.size for call in self.calls for e in call.entries}.values())

    @property
    def replicas(self) -> int:
        """How many served it. One that restarted counts again."""
        return 1 + max((call.replica or 0 for call in self.calls), default=0)

    def sped_up(self, factor: float) -> "Trace":
        if factor == 1:
            return self
        calls = [call._replace(time=call.time and call.time / factor) for call in self.calls]
        return replace(self, calls=calls)

    def as_admitted(self) -> "Trace":
        """Timed and ordered by when the server let each request in, as its policies saw them."""
        calls = sorted(map(_at_admission, self.calls), key=lambda call: call.time or 0.0)
        return replace(self, calls=calls)

    def prefix_only(self) -> "Trace":
        """As a server without spans sees it: text is reusable only behind the same text."""
        chained: dict[tuple[Key, Key], Entry] = {}
        calls = []
        for call in self.calls:
            entries = list(call.entries[: call.chain])
            for span in call.entries[call.chain :]:
                parent = entries[-1].key if entries else None
                entry = span._replace(key=("behind", len(chained)), parent=parent)
                entries.append(chained.setdefault((parent, span.key), entry))
            calls.append(call._replace(entries=tuple(entries), chain=len(entries)))
        return replace(self, calls=calls)


def _at_admission(call: TraceRequest) -> TraceRequest:
    if call.time is None or call.measured is None:
        return call
    queued = call.measured.admitted
    measured = RecordedTimes(*(seconds - queued for seconds in call.measured))
    return call._replace(time=call.time + queued, measured=measured, queued=call.queued + queued)


def chain(keys: Iterable[Key], tokens: int, parent: Key | None = None) -> list[Entry]:
    """Prefix blocks of one unit each."""
    keys = list(keys)
    return [*map(Entry, keys, repeat(1), repeat(tokens), [parent, *keys])]
