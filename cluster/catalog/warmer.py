"""Computes collections' KV ahead of the requests that will want it."""

import asyncio
import logging
import time
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from affix.actors.registry.interface import Declaration, DeclarationKey
from affix.cluster.catalog.peers import Peers
from affix.cluster.catalog.registry_mirror import RegistryMirror
from affix.cluster.catalog.residency import Residency
from affix.cluster.catalog.rows import alive
from affix.cluster.routing.interface import Backend, OverloadedError, UnavailableError
from affix.engine.errors import RequestError
from affix.engine.requests.request import Reuse
from affix.utils.sizes import format_size

log = logging.getLogger(__name__)

# Enough to fill a step. A replica holds a batch's pages until all of it is done.
_BATCH_TOKENS = 512
_TOPIC = "warmed"

_Goal = tuple[str, tuple[tuple[str, str, int], ...]]
"""A collection's edition, and the tiers there are. When either changes, it is warmed again."""


@dataclass(slots=True)
class _Job:
    task: asyncio.Task[None] | None = None
    awaited: bool = False
    """Someone is waiting, so it competes with requests and doesn't yield to them."""
    reached: _Goal | None = None
    refusal: str | None = None

    @property
    def running(self) -> bool:
        return self.task is not None and not self.task.done()


class Warmer:
    """Warms as many of a collection's documents as the tiers can hold, in order of name.

    What is resident is skipped, so nothing is recorded: a restart goes on where it left off.
    """

    def __init__(
        self, rows: RegistryMirror, backend: Backend, residency: Residency, peers: Peers
    ) -> None:
        self._rows = rows
        self._backend = backend
        self._residency = residency
        self._peers = peers
        self._jobs: dict[DeclarationKey, _Job] = {}
        peers.offer(_TOPIC, self._finished)

    def is_done(self, row: Declaration) -> bool:
        return self._reached(row) or row.edition in self._finished_elsewhere()

    def refusal(self, row: Declaration) -> str | None:
        """Why the replicas refused some document, if they did."""
        if job := self._jobs.get(row.key):
            return job.refusal
        return self._finished_elsewhere().get(row.edition)

    def tend(self) -> None:
        """Starts the work that is due, and forgets the collections that need none."""
        for key, job in list(self._jobs.items()):
            row = self._wanted(key)
            if not row or not (self._peers.leading or job.awaited or self._reached(row)):
                self.stop(key)
        for key in self._rows.tended:
            self.start(key)

    def start(self, key: DeclarationKey) -> None:
        """The reconciler warms in the background. Others do only for a caller who waits."""
        due = self._peers.leading or (key in self._jobs and self._jobs[key].awaited)
        if due and (row := self._wanted(key)) and not self._reached(row):
            job = self._jobs.setdefault(key, _Job())
            if not job.running:
                job.task = asyncio.create_task(self._run(key, job))
                job.task.add_done_callback(_log_failure)

    def stop(self, key: DeclarationKey) -> None:
        if (job := self._jobs.pop(key, None)) and job.task:
            job.task.cancel()

    async def finish(self, key: DeclarationKey) -> None:
        """Returns once the collection is warm, or is no longer to be."""
        if not ((job := self._jobs.get(key)) and job.awaited):
            self.stop(key)  # Its batch may be held up behind requests.
            job = self._jobs[key] = _Job(awaited=True)
        self.start(key)
        if task := job.task:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def close(self) -> None:
        tasks = [job.task for job in self._jobs.values() if job.task]
        for key in list(self._jobs):
            self.stop(key)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _reached(self, row: Declaration) -> bool:
        return row.key in self._jobs and self._jobs[row.key].reached == self._goal(row)

    def _finished(self) -> dict[str, str | None]:
        """Any refusal, by edition. Editions are random, so one names its collection too."""
        rows = filter(None, map(self._wanted, self._jobs))
        return {row.edition: self._jobs[row.key].refusal for row in rows if self._reached(row)}

    def _finished_elsewhere(self) -> Mapping[str, str | None]:
        heard = self._peers.heard(_TOPIC)
        return ChainMap(*(note for id, note in heard.items() if id != self._peers.id))

    def _wanted(self, key: DeclarationKey) -> Declaration | None:
        row = alive(self._rows.get(key))
        return row if row and row.warm else None

    def _goal(self, row: Declaration) -> _Goal:
        tiers = ((each.tier, each.node, each.capacity_bytes) for each in self._backend.contents())
        return row.edition, tuple(sorted(tiers))

    async def _run(self, key: DeclarationKey, job: _Job) -> None:
        try:
            while (row := self._wanted(key)) and job.reached != (goal := self._goal(row)):
                replicas = sum(tier == "device" for tier, _, _ in goal[1])
                if not replicas:
                    raise UnavailableError("no replica is up")
                job.refusal = None
                batches = deque(_batches(await self._missing(row)))
                workers = [
                    asyncio.create_task(self._work(row, job, batches)) for _ in range(replicas)
                ]
                try:
                    await asyncio.gather(*workers)
                finally:
                    for worker in workers:
                        worker.cancel()
                job.reached = goal
        finally:
            job.awaited = False

    async def _missing(self, row: Declaration) -> list[Declaration]:
        documents = self._rows.of(row.tenant).shelf("document", row.name).page()
        token_bytes = self._backend.info.kv_bytes_per_token
        capacity = self._residency.capacity_bytes()
        fitting, room = dict[tuple[str, ...], Declaration](), capacity // token_bytes
        for document in documents:
            if document.span_ids not in fitting:
                if (room := room - document.tokens - self._backend.info.effect_tokens) < 0:
                    log.warning("a collection is larger than the tiers' %s", format_size(capacity))
                    break
                fitting[document.span_ids] = document
        held = await self._residency.of_rows([*fitting.values()], row.salt, row)
        missing = [each for each, tiers in zip(fitting.values(), held, strict=True) if not tiers]
        if missing:
            states = len(missing) * self._backend.info.effect_tokens
            size = format_size((sum(each.tokens for each in missing) + states) * token_bytes)
            log.info("warming %d documents, which take %s", len(missing), size)
        return missing

    async def _work(self, row: Declaration, job: _Job, batches: deque[list[Declaration]]) -> None:
        while batches and self._rows.get(row.key) == row:
            batch = batches.popleft()
            reuse = Reuse(salt=row.salt, tenant=row.tenant, as_of=time.time())
            try:
                spans = await self._residency.spans(batch, row.lead_in)
                await self._backend.warm(spans, reuse, not job.awaited)
            except RequestError as error:
                if len(batch) > 1:
                    batches.extendleft([document] for document in batch)
                else:
                    job.refusal = f"{batch[0].name!r} wasn't warmed. {error}"
            finally:
                # One may have been deleted meanwhile.
                self._rows.release_unused(row.tenant, (id for d in batch for id in d.span_ids))


def _batches(documents: Sequence[Declaration]) -> Iterator[list[Declaration]]:
    batch, tokens = [], 0
    for document in documents:
        batch.append(document)
        if (tokens := tokens + document.tokens) >= _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _log_failure(task: asyncio.Task[None]) -> None:
    """It is started again at the next `tend`."""
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, UnavailableError | OverloadedError):
        log.error("warming failed", exc_info=error)
