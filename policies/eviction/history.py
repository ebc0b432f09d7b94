"""What `learned` remembers of recent keys, resident or not, and the kinds it sorts them into."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from affix.policies.eviction.lifetable import AGE_EDGES, LifeTable
from affix.policies.interface import Entry, Key

# The keys remembered: this many, or so many times the resident ones, whichever is more.
_LEAST_KEYS = 1 << 15
_KEYS_PER_RESIDENT = 8

AccessKind = tuple[Hashable, ...]


@dataclass(slots=True, eq=False)
class Cohort:
    """The keys of one kind that one request used. They tend to return together."""

    row: int
    born: int
    waiting: int = 0
    weight: float = 1.0
    """Of each key, so that a long prompt is no more evidence than a short one."""


@dataclass(slots=True)
class _LastAccess:
    cohort: Cohort
    uses: int = 1
    gap: float = 0.0
    """The mean number of requests between its recent uses."""


class AccessHistory:
    """Time is counted in requests."""

    def __init__(self) -> None:
        self.now = 0
        self._table = LifeTable()
        self._records: OrderedDict[Key, _LastAccess] = OrderedDict()
        self._cohorts: dict[Cohort, None] = {}
        self._next_fit = 8

    def worth(self, cohort: Cohort) -> float:
        by_age = self._table.worth[cohort.row]
        return by_age[bisect_right(AGE_EDGES, self.now - cohort.born, hi=len(by_age)) - 1]

    def observe(self, entries: Sequence[Entry]) -> None:
        self.now += 1
        records = self._records
        unique = {entry.key: entry for entry in entries}
        reused: dict[Cohort, int] = {}
        for key in unique:
            if record := records.get(key):
                records.move_to_end(key)
                reused[record.cohort] = reused.get(record.cohort, 0) + 1
                gap = self.now - record.cohort.born
                record.gap += (gap - record.gap) / min(record.uses, 8)
                record.uses += 1
        for cohort, count in reused.items():
            self._table.reused.append(self._end(cohort, count))
        for kind, keys in self._classify(list(unique.values())).items():
            self._start(kind, keys)

    def cohort(self, entry: Entry) -> Cohort:
        """An entry that no request announced, like a page of output, shares its parent's fate."""
        if record := self._records.get(entry.key):
            return record.cohort
        if parent := self._records.get(entry.parent):
            parent.cohort.waiting += 1
            self._records[entry.key] = _LastAccess(parent.cohort)
            return parent.cohort
        return self._start(("unannounced",), [entry.key])

    def tidy(self, resident: int) -> None:
        """Forgets the oldest keys, and learns from what happened lately. Amortized O(1)."""
        forgotten: dict[Cohort, int] = {}
        for _ in range(len(self._records) - max(_LEAST_KEYS, _KEYS_PER_RESIDENT * resident)):
            cohort = self._records.popitem(last=False)[1].cohort
            forgotten[cohort] = forgotten.get(cohort, 0) + 1
        for cohort, count in forgotten.items():
            self._table.abandoned.append(self._end(cohort, count))
        if self.now >= self._next_fit or len(self._table.abandoned) > _LEAST_KEYS:
            self._table.refit(
                [(c.row, self.now - c.born, c.waiting * c.weight) for c in self._cohorts]
            )
            interval = max(min(self.now // 8, 256), len(self._cohorts) // 16, 8)
            self._next_fit = self.now + interval

    def _start(self, kind: AccessKind, keys: list[Key]) -> Cohort:
        cohort = Cohort(self._table.row(kind), self.now, len(keys), 1 / len(keys))
        self._cohorts[cohort] = None
        for key in keys:
            if record := self._records.get(key):
                record.cohort = cohort
            else:
                self._records[key] = _LastAccess(cohort)
        return cohort

    def _end(self, cohort: Cohort, count: int) -> tuple[int, int, float]:
        cohort.waiting -= count
        if not cohort.waiting:
            del self._cohorts[cohort]
        return cohort.row, self.now - cohort.born, count * cohort.weight

    def _classify(self, entries: list[Entry]) -> dict[AccessKind, list[Key]]:
        kinds: dict[AccessKind, list[Key]] = {}
        start = 0
        for end, entry in enumerate(entries, 1):
            if end == len(entries) or entries[end].parent != entry.key:
                if end - start == 1 and entry.parent is None:
                    kind = _popularity("span", self._records.get(entry.key))
                    kinds.setdefault(kind, []).append(entry.key)
                else:
                    self._classify_chain([block.key for block in entries[start:end]], kinds)
                start = end
        return kinds

    def _classify_chain(self, keys: list[Key], kinds: dict[AccessKind, list[Key]]) -> None:
        """A chain is an opening that others share, a conversation so far, and a last block."""
        records = [self._records.get(key) for key in keys]
        known = records.index(None) if None in records else len(keys)
        uses = [record.uses for record in records[:known] if record]
        shared = _opening_length(uses, len(keys))
        turn = uses[shared] if shared < known else 1
        turns = min((turn - 1).bit_length(), 5)
        conversation = ("turn", turns, min((len(keys) - known).bit_length(), 5))
        for key, record in zip(keys[:shared], records, strict=False):
            kinds.setdefault(_popularity("opening", record), []).append(key)
        if shared < len(keys) - 1:
            kinds.setdefault(conversation, []).extend(keys[shared:-1])
        if shared < len(keys):
            kinds.setdefault(("last", records[-1] is None, turn > 1), []).append(keys[-1])


def _opening_length(uses: list[int], blocks: int) -> int:
    """Along one conversation, uses fall by one a turn. Where prompts part ways, they plunge."""
    if uses and uses[-1] > 2 and (2 * len(uses) < blocks or uses[-1] > 32):
        return len(uses)
    plunges = (at for at in range(len(uses) - 1, 0, -1) if uses[at - 1] > 2 * uses[at] + 1)
    return next(plunges, 0)


def _popularity(family: str, record: _LastAccess | None) -> AccessKind:
    if record is None:
        return (family + " new",)
    return family, min((record.uses - 1).bit_length(), 3), int(record.gap).bit_length()
