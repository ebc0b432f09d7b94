"""What a registry may lose, kept in the memory of the one process that serves it."""

import threading
import time
from collections import defaultdict
from typing import NamedTuple

from affix.actors.registry.interface import JOURNAL_LENGTH, Meeting, Written


class _Member(NamedTuple):
    note: str
    expires: float


class PassingState:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._journal: dict[str, Written] = {}
        self._groups = defaultdict[str, dict[str, _Member]](dict)

    def record(self, after: str, written: Written) -> None:
        with self._lock:
            self._journal[after] = written
            if len(self._journal) > JOURNAL_LENGTH:
                del self._journal[next(iter(self._journal))]

    def written_after(self, revision: str) -> Written | None:
        return self._journal.get(revision)

    def meet(self, group: str, member: str, note: str, seconds: float) -> Meeting:
        """Whoever has been there longest leads."""
        with self._lock:
            now = time.monotonic()
            members = self._groups[group] | {member: _Member(note, now + seconds)}
            members = {id: each for id, each in members.items() if each.expires > now}
            self._groups[group] = members
        return Meeting(next(iter(members), ""), {id: each.note for id, each in members.items()})
