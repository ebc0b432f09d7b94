"""Continuous batching: who is admitted, what runs next, and who yields when pages run out."""

import logging
import time
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice

from affix.engine.decoding.passes import Grants
from affix.engine.decoding.sequence import DecodingMode, SequenceState, Submission
from affix.engine.decoding.speculation import Speculation
from affix.engine.errors import RequestError
from affix.engine.execution.plan import PREFILL_ROWS, StepPlan, StepResult
from affix.engine.requests.cache_keys import span_items
from affix.engine.requests.outputs import Output, ReuseReport
from affix.engine.scheduling.discovery import Discovery
from affix.engine.scheduling.fairness import Fairness, RequestQueue
from affix.engine.scheduling.image_encoder import ImageEncoder
from affix.engine.scheduling.kv_manager import KVManager
from affix.engine.scheduling.offloading import TierLoader
from affix.engine.scheduling.recurrent_states import RecurrentKVManager
from affix.engine.scheduling.report import reuse_report
from affix.engine.scheduling.thin_pages import WindowKVManager
from affix.engine.status import Counters, EngineInfo, EngineStats, PageCounts, Savings
from affix.kvstore.device.cache import DeviceCache
from affix.kvstore.transfer.connector import Found

logger = logging.getLogger(__name__)

MAX_RUNNING = 256
# How many waiting sequences may have their KV fetched ahead, which holds it in host memory.
LOOKAHEAD = 8
# How many cache entries one submission takes hold of in a step, since the others wait meanwhile.
_CLAIMS_PER_STEP = 1024


class Scheduler:
    """Each `schedule` that returns some chunks is followed by `update` or `fail`."""

    def __init__(
        self,
        mode: DecodingMode,
        cache: DeviceCache,
        loader: TierLoader,
        info: EngineInfo,
        token_budget: int,
        discovery: Discovery,
        speculation: Speculation | None = None,
        thin: DeviceCache | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        self._mode = mode
        self._cache = cache
        self._loader = loader
        self._thin = thin
        self._images = images
        self._kv: KVManager
        if thin:
            self._kv = WindowKVManager(mode, cache, loader, info, thin)
        else:
            manager = RecurrentKVManager if info.recurrent else KVManager
            self._kv = manager(mode, cache, loader, info)
        self._info = info
        self._discovery = discovery
        self._budget = token_budget
        self._speculation = speculation
        self._queue = RequestQueue()
        self._running = self._queue.running
        self._fairness = Fairness()
        self._started = 0.0
        self._claimed = Counter[Submission]()
        """How many cache entries each has taken hold of in this step."""
        self._grants: Grants = {}
        self._outputs: list[Output] = []
        self._counters = Counters()
        self._seconds_per_token: float | None = None

    def add(self, sequence: SequenceState) -> None:
        sequence.arrival = self._cache.now()
        self._queue.enqueue(sequence)

    def cancel(self, sequence: SequenceState) -> None:
        self._loader.end_search(sequence)
        if sequence in self._running:
            self._record(sequence)
            self._kv.release(sequence)
        self._queue.remove(sequence)

    def schedule(self) -> StepPlan:
        """Admits what fits, and plans the next step."""
        self._started = time.perf_counter()
        fairness = self._fairness
        if all(each.background or fairness.rests(each) for each in self._queue.submissions):
            fairness.forgive()
        self._retry_failed_loads()
        self._admit()
        for sequence in list(self._running):
            if not sequence.current_pass and self._kv.is_ready(sequence):
                self._begin(sequence)
        self._grow()
        for sequence, error in self._images.supply(self._running).items() if self._images else ():
            self._end(sequence, error)
        wanted = [sequence for sequence in self._running if not sequence.background]
        due = [sequence for sequence in wanted if not fairness.rests(sequence.submission)]
        self._grants = self._mode.fill_step(due, self._budget)
        if not self._grants:
            fairness.forgive()
            self._grants = self._mode.fill_step(wanted or list(self._running), self._budget)
        self._grants = self._kv.allot(self._grants)
        if self._speculation:
            rows = sum(self._grants.values())
            budget = rows + self._kv.draft_room(self._budget - rows)
            self._grants = self._speculation.add_drafts(self._grants, wanted, budget, self._kv.fit)
        self._loader.writer.start_batch()  # Last, so that requests had first call on the pages.
        return self._kv.plan(self._grants)

    def update(self, result: StepResult) -> None:
        """Moves on every sequence whose pass the step completed."""
        grants, self._grants = self._grants, {}
        busy_claiming = [each for each, n in self._claimed.items() if n >= _CLAIMS_PER_STEP]
        seconds = time.perf_counter() - self._started
        self._fairness.charge(seconds, grants, self._running, busy_claiming)
        for (granted, rows), readings in zip(grants.items(), result.readings, strict=True):
            granted.advance(rows, readings)
        self._count_step(grants, result.seconds)
        self._counters.encoded_spans += self._kv.finish_encodings()
        for sequence in self._running:
            if sequence.current_pass in grants or not grants.keys().isdisjoint(sequence.encodings):
                sequence.last_step = self._counters.forward_passes
        for sequence in [each for each in self._running if each.current_pass in grants]:
            self._kv.publish(sequence)
            if sequence.current_pass and not sequence.current_pass.rows:
                self._advance(sequence)
        self._kv.end_step()

    def fail(self, error: Exception) -> None:
        """Ends the sequences of a step that raised. The others go on."""
        logger.error("a step failed", exc_info=error)
        grants, self._grants = self._grants, {}
        for sequence in list(self._running):
            if grants.keys() & sequence.awaited_passes:
                self._end(sequence, error)
        self._kv.end_step()

    def forget_figures(self) -> None:
        self._counters, self._seconds_per_token = Counters(), None

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> EngineStats:
        accounts, counters = self._cache.accounts, self._counters
        return EngineStats(
            running=sum(not sequence.background for sequence in self._running),
            waiting=self._queue.count_waiting(),
            queued_tokens=self._queued_tokens(),
            seconds_per_token=self._seconds_per_token,
            pages=_page_counts(self._cache),
            counters=replace(
                counters, hit_tokens=counters.hit_tokens.copy(), evictions=accounts.evictions
            ),
            eviction=accounts.eviction,
            thin_pages=_page_counts(self._thin) if self._thin else None,
            state_slots=self._kv.state_slots,
        )

    def _count_step(self, grants: Grants, seconds: float) -> None:
        self._counters.forward_passes += 1
        if (rows := sum(grants.values())) >= PREFILL_ROWS:
            before = self._seconds_per_token or seconds / rows
            self._seconds_per_token = 0.8 * before + 0.2 * seconds / rows
        self._mode.count_step(grants, seconds, self._counters)

    def _queued_tokens(self) -> int:
        blocks, waiting = self._cache.blocks, list(self._queue.waiting)
        # The choices of a prompt have one arrangement.
        arrangements = {id(each.arrangement): each.arrangement for each in waiting}
        absent = {
            item.key: item.tokens
            for arrangement in arrangements.values()
            for item in arrangement.items
            if item.key not in blocks
        }
        prompts = sum(
            each.current_pass.rows if each.current_pass else each.arrangement.private_tokens
            for each in (*self._running, *waiting)
            if not each.reported
        )
        return sum(absent.values()) + prompts + self._kv.tokens_to_encode

    def _admit(self) -> None:
        """In turn. One that waits for KV is overtaken; a request that lacks room is not."""
        passed: list[SequenceState] = []
        stalled: defaultdict[str, Counter[Submission]] = defaultdict(Counter)
        claimed = self._claimed = Counter()
        roomless: set[Submission] = set()

        def eligible(submission: Submission) -> bool:
            own = stalled[submission.tenant]
            patient = len(own) < LOOKAHEAD and own[submission] < LOOKAHEAD
            done = submission in roomless or claimed[submission] >= _CLAIMS_PER_STEP
            return patient and not (done or self._fairness.rests(submission))

        while sequence := self._queue.take_next(eligible):
            found = self._search(sequence)
            if found is None or self._kv.prefix_under_way(sequence, self._running):
                passed.append(sequence)
                stalled[sequence.submission.tenant][sequence.submission] += 1
            elif self._claim(sequence, found):
                sequence.admitted_at = sequence.admitted_at or time.time()
                self._queue.start(sequence)
                self._loader.end_search(sequence)
                claimed[sequence.submission] += len(sequence.held)
            elif self._running or self._loader.busy:
                passed.append(sequence)
                if not sequence.warming:
                    break
                roomless.add(sequence.submission)
            elif sequence.kept:  # Pages that are read only in part take more room.
                self._discovery.plan(sequence, lambda key: False)
                passed.append(sequence)
            else:
                self._end(sequence, _no_room())
        for sequence in reversed(passed):
            self._queue.enqueue(sequence, first=True)
        for sequence in islice(self._queue.waiting, LOOKAHEAD):
            self._search(sequence)

    def _search(self, sequence: SequenceState) -> dict[bytes, Found] | None:
        """Settles what it keeps of earlier requests, and finds that and the rest in the tiers."""
        discovery, loader = self._discovery, self._loader
        # One that has run goes on as it began, while it can.
        if sequence.planned_at != discovery.version and not sequence.admitted_at:
            discovery.plan(sequence, loader.is_cached)
        found = loader.search(sequence, self._kv.wanted_prefix, self._seconds_per_token)
        is_cached = partial(loader.is_cached, found=found)
        if found is not None and not all(is_cached(page.key) for page in sequence.kept_pages):
            discovery.plan(sequence, is_cached)
        return found

    def _record(self, sequence: SequenceState) -> None:
        if sequence.context:
            self._discovery.record(sequence, partial(self._kv.deleted, sequence=sequence))

    def _claim(self, sequence: SequenceState, found: dict[bytes, Found]) -> bool:
        """Takes a place and pages, from warming or from whoever has more than a fair share."""
        while True:
            spare = self._mode.spare_pages(self._queue.requests_running)
            if len(self._running) < MAX_RUNNING and self._kv.claim(sequence, found, spare):
                return True
            if (other := self._queue.yielding_to(sequence)) is None:
                return False
            self._preempt(other)

    def _begin(self, sequence: SequenceState) -> None:
        if not sequence.warming:
            sequence.program = self._mode.decode(sequence)
            self._advance(sequence)
            return
        if not sequence.reported:
            sequence.reported = True
            for block in sequence.spans.values():
                self._loader.writer.write_through(block)
        if not any(map(self._loader.writer.writing, sequence.spans.values())):
            sequence.answer.finish()
            self._end(sequence)

    def _advance(self, sequence: SequenceState) -> None:
        assert sequence.program
        try:
            sequence.current_pass = next(sequence.program, None)
        except Exception as error:
            if not isinstance(error, RequestError):
                logger.exception("request %s failed", sequence.request.id)
            self._emit(sequence)  # What it generated before the error stands.
            self._end(sequence, error)
            return
        if sequence.current_pass:
            self._emit(sequence)
        else:
            self._kv.publish(sequence)  # Its last draft may have filled a page.
            self._end(sequence)

    def _grow(self) -> None:
        """Oldest first, each sequence gets room for its next pass, at the cost of others."""
        for sequence in list(self._running):
            while (step := sequence.current_pass) and not self._kv.fit(sequence, step.slots_needed):
                if len(self._running) > 1 or self._loader.busy:
                    self._preempt(self._queue.first_to_yield())
                elif sequence.kept:
                    self._preempt(sequence)
                    self._discovery.plan(sequence, lambda key: False)
                else:
                    self._end(sequence, _no_room())
        in_use = self._info.pages - self._cache.accounts.available
        self._counters.peak_pages_in_use = max(self._counters.peak_pages_in_use, in_use)

    def _retry_failed_loads(self) -> None:
        if failed := self._loader.poll():
            for sequence in reversed([s for s in self._running if failed.intersection(s.held)]):
                self._requeue(sequence)
                items = [*sequence.arrangement.items, *sequence.chain.items, *sequence.kept_pages]
                self._loader.distrust(sequence, [*items, *(block.item for block in failed)])

    def _requeue(self, sequence: SequenceState) -> None:
        sequence.reported &= not sequence.warming  # Its span may have to be written again.
        self.cancel(sequence)
        self._queue.enqueue(sequence, first=True)

    def _preempt(self, sequence: SequenceState) -> None:
        self._counters.preemptions += not sequence.warming
        sequence.preemptions += 1
        self._requeue(sequence)

    def _end(self, sequence: SequenceState, error: Exception | None = None) -> None:
        sequence.answer.pending.error = error
        self._emit(sequence)
        self.cancel(sequence)

    def _emit(self, sequence: SequenceState) -> None:
        output = sequence.answer.take()
        if output is None:
            return
        counters, request = self._counters, sequence.request
        if not sequence.reported and not output.error:
            sequence.reported = True
            output.report, hits = reuse_report(sequence, self._info.page_size)
            counters.prompt_tokens += output.report.prompt_tokens
            counters.queried_tokens += output.report.prompt_tokens if request.reuse.cache else 0
            counters.hit_tokens += hits
            counters.anchor_tokens += len(output.report.recomputed)
            self._count_savings(sequence, output.report)
            if self._info.discover and not output.final:
                self._record(sequence)  # A long answer mustn't hold back its prompt's KV.
            if request.layout.alternatives and request.reuse.cache:
                others = span_items(request.layout.alternatives, request.reuse, self._info)
                self._loader.prefetch(others)
        counters.generated_tokens += len(output.tokens)
        counters.drafted_tokens += output.drafts.accepted + output.drafts.rejected
        counters.accepted_tokens += output.drafts.accepted
        output.timing = sequence.stamp()
        self._outputs.append(output)

    def _count_savings(self, sequence: SequenceState, report: ReuseReport) -> None:
        prefix = report.prefix_tokens + report.cached_anchors
        seconds = report.cached_tokens * (self._seconds_per_token or 0)
        spans, missed = report.cached_tokens - prefix, sequence.discoverable_tokens
        added = Savings(report.prompt_tokens, spans, prefix, seconds, missed)
        tenant, before = sequence.request.reuse.tenant, self._counters.savings
        # A new dictionary, so that the figures taken after each step needn't copy it.
        self._counters.savings = before | {tenant: before.get(tenant, Savings()) + added}


def _page_counts(cache: DeviceCache) -> PageCounts:
    total, free = cache.accounts.capacity, cache.accounts.free
    cached = cache.accounts.evictable + cache.idle_pinned_pages()
    return PageCounts(total, free, cached, total - free - cached)


def _no_room() -> RequestError:
    return RequestError(
        "The request doesn't fit in the device cache beside the pinned spans. "
        "Unpin some, or raise --device-cache."
    )
