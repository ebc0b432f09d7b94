"""Shares the engine's time, where equal shares of a step's tokens aren't enough.

Everyone in a step waits for all of it. So whoever filled a slow step sits out for a while.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable

from affix.engine.decoding.interface import Grants
from affix.engine.decoding.sequence import SequenceState, Submission

# A slow step takes this long, and this many times the quickest. Below that, batching is free.
_SLOW_SECONDS = 0.05
_SLOW_RATIO = 4
_SHARE_OWED = 0.5
_MANY_PASSES = 8


class TimeShare:
    def __init__(self) -> None:
        self._quickest = math.inf
        self._owed = 0.0
        self._resting: set[Submission | str] = set()
        """Submissions, or else a tenant."""

    def rests(self, submission: Submission) -> bool:
        return submission in self._resting or submission.tenant in self._resting

    def forgive(self) -> None:
        """Nobody else has a use for the time."""
        self._resting, self._owed = set(), 0.0

    def charge(
        self,
        seconds: float,
        grants: Grants,
        running: Iterable[SequenceState],
        busy_claiming: Collection[Submission],
    ) -> None:
        """Call it before the sequences move on from the step that took `seconds`."""
        self._quickest = min(self._quickest, seconds)
        if self._resting:
            self._owed -= seconds
            if self._owed <= 0:
                self.forgive()
        elif seconds > max(_SLOW_SECONDS, _SLOW_RATIO * self._quickest):
            owners = {
                ready: each.submission
                for each in running
                for ready in (each.current_pass, *each.encodings)
                if ready and ready in grants
            }
            rows = Counter[str]()
            for ready, submission in owners.items():
                rows[submission.tenant] += grants[ready]
            passes = Counter(owners.values())
            wide = {submission for submission, count in passes.items() if count >= _MANY_PASSES}
            self._resting = {*wide, *busy_claiming} or {tenant for tenant, _ in rows.most_common(1)}
            self._owed = _SHARE_OWED * seconds
