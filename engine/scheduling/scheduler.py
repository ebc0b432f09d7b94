"""Continuous batching: who is admitted, what runs next, and who yields when pages run out."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from affix.engine.decoding.passes import Pass, Program
from affix.engine.decoding.sequence import Job
from affix.engine.errors import RequestError
from affix.engine.execution.executor import PREFILL_ROWS, Chunk
from affix.engine.requests.cache_keys import span_items
from affix.engine.requests.outputs import Output
from affix.engine.scheduling.budget import causal_step, diffusion_step
from affix.engine.scheduling.kv_manager import Supply
from affix.engine.scheduling.loads import Tiers
from affix.engine.scheduling.report import reuse_report
from affix.engine.status import Counters, EngineInfo, EngineStats, PageCounts
from affix.kvstore.device.cache import DeviceCache

logger = logging.getLogger(__name__)

MAX_RUNNING = 256
# How many waiting jobs may have their KV fetched ahead, which holds it in host memory.
LOOKAHEAD = 8


class Scheduler:
    def __init__(
        self,
        cache: DeviceCache,
        tiers: Tiers,
        info: EngineInfo,
        token_budget: int,
        start: Callable[[Job], Program[None]],
    ) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        """Oldest first."""
        self.counters = Counters()
        self.seconds_per_token: float | None = None
        self._cache = cache
        self._tiers = tiers
        self._supply = Supply(cache, tiers, info)
        self._info = info
        self._budget = token_budget
        self._start = start
        self._outputs: list[Output] = []

    def plan(self) -> list[Chunk]:
        """Admits what fits, and returns the next step's work."""
        self._retry_failed_loads()
        self._admit()
        for job in list(self.running):
            if job.work is None and all(held.ready_at is not None for held in job.held):
                self._begin(job)
        self._grow()
        if self._info.diffusion:
            by_wait = sorted(self.running, key=lambda job: job.last_step)
            passes = [job.work for job in by_wait if job.work]
            return diffusion_step(list(self._supply.encoders.values()), passes, self._budget)
        ready = dict.fromkeys(work for job in self.running for work in self._passes_of(job))
        return causal_step(list(ready), self._budget)

    def settle(self, chunks: Sequence[Chunk], seconds: float) -> None:
        """Moves on every job whose pass the step completed."""
        self._count_step(chunks, seconds)
        self.counters.encoded_spans += self._supply.finish_encodings()
        ran = {chunk.work for chunk in chunks}
        for job in [job for job in self.running if job.work in ran]:
            job.last_step = self.counters.forward_passes
            self._supply.publish(job)
            if job.work and not job.work.rows:
                self._advance(job)

    def fail(self, chunks: Sequence[Chunk], error: Exception) -> None:
        """Ends the jobs of a step that raised. The others go on."""
        logger.error("a step failed", exc_info=error)
        ran = {chunk.work for chunk in chunks}
        for job in [job for job in self.running if ran.intersection(self._passes_of(job))]:
            self._end(job, error)

    def cancel(self, job: Job) -> None:
        self._tiers.end_search(job)
        if job in self.running:
            self.running.remove(job)
            self._supply.release(job)
        else:
            self.waiting.remove(job)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> EngineStats:
        accounts, counters = self._cache.accounts, self.counters
        cached = accounts.evictable + self._cache.idle_pinned_pages()
        total, free = self._info.pages, accounts.free
        return EngineStats(
            running=len(self.running),
            waiting=len(self.waiting),
            queued_tokens=self._queued_tokens(),
            seconds_per_token=self.seconds_per_token,
            pages=PageCounts(total, free, cached, total - free - cached),
            counters=replace(
                counters, hit_tokens=counters.hit_tokens.copy(), evictions=accounts.evictions
            ),
        )

    def _count_step(self, chunks: Sequence[Chunk], seconds: float) -> None:
        self.counters.forward_passes += 1
        if (rows := sum(chunk.rows for chunk in chunks)) >= PREFILL_ROWS:
            before = self.seconds_per_token or seconds / rows
            self.seconds_per_token = 0.8 * before + 0.2 * seconds / rows
        if chunks[0].work.opens_block:
            self.counters.recompute_seconds += seconds
            self.counters.recomputes += sum(len(chunk.work.outputs) > 0 for chunk in chunks)

    def _queued_tokens(self) -> int:
        residents = self._cache.residents
        absent = {
            item.key: item.tokens
            for job in self.waiting
            for item in job.arrangement.items
            if item.key not in residents
        }
        prompts = sum(
            job.work.rows if job.work else job.arrangement.private_tokens
            for job in (*self.running, *self.waiting)
            if not job.reported
        )
        encodings = sum(work.rows for work in self._supply.encoders.values())
        return sum(absent.values()) + prompts + encodings

    def _passes_of(self, job: Job) -> list[Pass]:
        """A job's own pass, or the encodings that it is waiting for."""
        encoders = self._supply.encoders
        return (
            [job.work] if job.work else [encoders[s] for s in job.spans.values() if s in encoders]
        )

    def _admit(self) -> None:
        """In order of arrival. A job that waits for KV is overtaken; one that lacks room is not."""
        passed: list[Job] = []
        while self.waiting and len(self.running) < MAX_RUNNING and len(passed) < LOOKAHEAD:
            job = self.waiting[0]
            found = self._tiers.search(job, self.seconds_per_token)
            if found is None or self._prefix_under_way(job):
                passed.append(self.waiting.popleft())
                continue
            # A spare page for each decoding job keeps a newcomer from being preempted at once.
            spare = 0 if self._info.diffusion else len(self.running)
            if self._supply.claim(job, found, spare):
                job.admitted_at = job.admitted_at or time.time()
                self.running.append(self.waiting.popleft())
                self._tiers.end_search(job)
            elif self.running or self._tiers.busy:
                break
            else:
                self._end(job, _no_room())
        self.waiting.extendleft(reversed(passed))
        for job in islice(self.waiting, LOOKAHEAD):
            self._tiers.search(job, self.seconds_per_token)

    def _prefix_under_way(self, job: Job) -> bool:
        """Whether a running job is about to fill the first prefix page that this one lacks.

        One that first waits for spans of no use to this job isn't worth waiting for.
        """
        spans = {item.key for item in job.arrangement.items}
        for index, item in enumerate(job.reusable_prefix()):
            if item.key not in self._cache.residents:
                return any(
                    not other.reported
                    and len(other.prefix) <= index < len(other.chain.items)
                    and other.chain.items[index].key == item.key
                    and all(s.ready_at or key in spans for key, s in other.spans.items())
                    for other in self.running
                )
        return False

    def _begin(self, job: Job) -> None:
        if not job.warming:
            job.program = self._start(job)
            self._advance(job)
        elif not job.reported:
            job.reported = True
            for resident in job.spans.values():
                if not self._tiers.writing(resident):
                    self._tiers.write_through(resident)
        if job.warming and not any(map(self._tiers.writing, job.spans.values())):
            job.answer.finish()
            self._end(job)

    def _advance(self, job: Job) -> None:
        assert job.program
        error = job.work.error if job.work else None
        if error is None:
            try:
                job.work = next(job.program, None)
            except RequestError as refusal:
                error = refusal
            except Exception as fault:
                logger.exception("request %s failed", job.request.id)
                error = fault
        if error or job.work is None:
            self._end(job, error)
        else:
            self._emit(job)

    def _grow(self) -> None:
        """Oldest first, each job gets room for its next pass, at the cost of the youngest."""
        for job in list(self.running):
            while job.work and not self._supply.fit(job, self._slots_for(job.work)):
                if len(self.running) > 1 or self._tiers.busy:
                    self.counters.preemptions += 1
                    self._requeue(self.running[-1])
                else:
                    self._end(job, _no_room())
        in_use = self._info.pages - self._cache.accounts.available
        self.counters.peak_pages_in_use = max(self.counters.peak_pages_in_use, in_use)

    def _slots_for(self, work: Pass) -> int:
        return len(work.context.tokens) if self._info.diffusion else work.end

    def _retry_failed_loads(self) -> None:
        if failed := self._tiers.poll():
            for job in reversed([job for job in self.running if failed.intersection(job.held)]):
                self._requeue(job)
                self._tiers.distrust(job, [*job.arrangement.items, *job.chain.items])

    def _requeue(self, job: Job) -> None:
        self.cancel(job)
        self.waiting.appendleft(job)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        job.answer.pending.error = error
        self._emit(job)
        self.cancel(job)

    def _emit(self, job: Job) -> None:
        output = job.answer.take()
        if output is None:
            return
        counters, request = self.counters, job.request
        if not job.reported and not output.error:
            job.reported = True
            output.report, hits = reuse_report(job, self._info.page_size)
            counters.prompt_tokens += output.report.prompt_tokens
            counters.queried_tokens += output.report.prompt_tokens if request.reuse.cache else 0
            counters.hit_tokens += hits
            counters.anchor_tokens += len(output.report.anchors)
            if request.layout.alternatives and request.reuse.cache:
                others = span_items(request.layout.alternatives, request.reuse, self._info)
                self._tiers.prefetch(others)
        counters.generated_tokens += len(output.tokens)
        output.timing = job.stamp()
        self._outputs.append(output)


def _no_room() -> RequestError:
    return RequestError(
        "The request doesn't fit in the device cache beside the pinned spans. "
        "Unpin some, or raise --device-cache."
    )
