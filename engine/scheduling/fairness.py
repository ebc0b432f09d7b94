"""Who waits and who runs, and whose turn it is: by tenant first, then by submission."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain

from affix.engine.decoding.passes import Grants
from affix.engine.decoding.sequence import SequenceState, Submission

# Warming that a caller waits for loses its work to a request only this often, so that it ends.
_WARMING_PREEMPTIONS = 2


class RequestQueue:
    def __init__(self) -> None:
        self.running: dict[SequenceState, None] = {}
        """Oldest first."""
        self.requests_running = 0
        """Those that aren't warming."""
        self._queues: dict[Submission, deque[SequenceState]] = {}
        self._of_tenant = Counter[str]()
        self._of_submission = Counter[Submission]()

    @property
    def waiting(self) -> Iterator[SequenceState]:
        return chain.from_iterable(self._queues.values())

    @property
    def submissions(self) -> Iterator[Submission]:
        return chain(self._queues, self._of_submission)

    def count_waiting(self) -> int:
        return sum(len(queue) for each, queue in self._queues.items() if not each.background)

    def enqueue(self, sequence: SequenceState, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.submission, deque())
        (queue.appendleft if first else queue.append)(sequence)

    def start(self, sequence: SequenceState) -> None:
        self.running[sequence] = None
        self._count(sequence.submission, 1)

    def remove(self, sequence: SequenceState) -> None:
        submission = sequence.submission
        if sequence in self.running:
            del self.running[sequence]
            self._count(submission, -1)
        elif (queue := self._queues.get(submission)) and sequence in queue:
            queue.remove(sequence)
            if not queue:
                del self._queues[submission]

    def take_next(self, eligible: Callable[[Submission], bool]) -> SequenceState | None:
        """From the tenant with the fewest running, and its submission with the fewest."""

        def turn(submission: Submission) -> tuple[int, ...]:
            return *self._load(submission), self._queues[submission][0].arrival

        if (chosen := min(filter(eligible, self._queues), key=turn, default=None)) is None:
            return None
        sequence = self._queues[chosen][0]
        self.remove(sequence)
        return sequence

    def first_to_yield(self) -> SequenceState:
        """Warming, or else the youngest of whoever has the most running."""

        def rank(sequence: SequenceState) -> tuple[int, ...]:
            return _yields_to_requests(sequence), *self._load(sequence.submission)

        return max(reversed(self.running), key=rank)

    def yielding_to(self, newcomer: SequenceState) -> SequenceState | None:
        """Who gives up its place. It then still has no less, so the two never swap back."""
        if newcomer.background or not self.running:
            return None
        other = self.first_to_yield()
        if other.background or (_yields_to_requests(other) and not newcomer.warming):
            return other
        _, their_tenant, theirs = self._load(other.submission)
        _, own_tenant, own = self._load(newcomer.submission)
        if other.submission.tenant != newcomer.submission.tenant:
            theirs, own = their_tenant, own_tenant
        # Or it would take the place of requests, and at once lose it to them.
        return other if theirs > own + 1 and other.warming >= newcomer.warming else None

    def _load(self, submission: Submission) -> tuple[bool, int, int]:
        tenant = self._of_tenant[submission.tenant]
        return submission.background, tenant, self._of_submission[submission]

    def _count(self, submission: Submission, change: int) -> None:
        self._of_submission[submission] += change
        if not self._of_submission[submission]:
            del self._of_submission[submission]
        self.requests_running += 0 if submission.warming else change
        if not submission.background:
            self._of_tenant[submission.tenant] += change


def _yields_to_requests(sequence: SequenceState) -> bool:
    patient = sequence.background or sequence.preemptions < _WARMING_PREEMPTIONS
    return sequence.warming and (patient or sequence.reported)


# A slow step takes this long, and this many times the quickest. Below that, batching is free.
_SLOW_SECONDS = 0.05
_SLOW_RATIO = 4
_SHARE_OWED = 0.5
_MANY_PASSES = 8


class Fairness:
    """Everyone in a step waits for all of it. So whoever filled a slow one sits out for a while."""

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
