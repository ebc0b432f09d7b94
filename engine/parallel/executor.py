"""The first rank's executor, which has the others run each plan with it."""

import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from affix.engine.errors import ModelError
from affix.engine.execution.executor import Executor, Setup
from affix.engine.execution.plan import Reading, SpanScores, StepPlan, StepResult
from affix.engine.models.low_rank import Factors
from affix.engine.models.sharding import Shard
from affix.engine.models.spec import ModelSpec
from affix.engine.parallel.collectives import DistributedRanks, open_rendezvous
from affix.engine.parallel.worker_group import (
    Launcher,
    RankLostError,
    ReadPages,
    WorkerGroup,
    WorkerInit,
    WritePages,
)
from affix.kvstore.shapes import KVShape
from affix.kvstore.tiers.block import Bytes, empty_bytes
from affix.kvstore.transfer.copier import Copier, Loads


class ParallelExecutor(Executor):
    """`pool` is the first rank's. The others' have the same pages, and other heads."""

    def __init__(
        self,
        setup: Setup,
        device: torch.device,
        size: int,
        launcher: Launcher,
        on_loss: Callable[[], None],
    ) -> None:
        self._workers = workers = WorkerGroup(size, launcher)
        self._whole_shape = setup.spec.kv_shape(setup.kv_dtype)
        weakref.finalize(self, workers.lose, "the engine is gone")
        workers.on_loss.append(on_loss)
        try:
            workers.start(device)
            self._rendezvous = open_rendezvous()
            threads, port = torch.get_num_threads(), self._rendezvous.port
            workers.broadcast(WorkerInit(setup, size, threads, port))
            ranks = DistributedRanks(port, Shard(0, size), device)
            workers.on_loss.append(ranks.abort)
            model, pages = setup.load(device, ranks)
            workers.broadcast(pages := min(pages, *workers.gather()))
            super().__init__(model, setup.kv_dtype, pages, setup.page_size)
        except BaseException as error:
            self.close()
            if isinstance(error, RankLostError):
                raise ModelError(f"{setup.spec.name} can't be loaded: {error}") from None
            raise

    @property
    def lost(self) -> Exception | None:
        return self._workers.lost

    def execute(self, plan: StepPlan) -> StepResult:
        """Any failure is the last, since the ranks would no longer be in step."""
        try:
            self._workers.broadcast(plan)
            readings, seconds = super().execute(plan)
            others = self._workers.gather()
        except BaseException as error:
            self._workers.lose(f"a step failed on one of the ranks: {error!r}")
            raise
        chunks = zip(readings, *others, strict=True)
        return StepResult([_with_all_scores(own, theirs) for own, *theirs in chunks], seconds)

    def set_adapter(self, name: bytes, factors: Factors | None, spec: ModelSpec) -> None:
        """The first rank goes first, so that the others never meet factors that don't fit."""
        super().set_adapter(name, factors, spec)
        self._workers.broadcast((name, factors, spec))
        self._workers.gather()

    def synchronize(self) -> None:
        if self.lost:
            raise self.lost
        super().synchronize()

    def copier(self) -> Copier:
        return GroupCopier(super().copier(), self._workers, self._whole_shape)

    def close(self) -> None:
        self._workers.lose("the engine was closed")


def _with_all_scores(own: Sequence[Reading], others: Sequence[Sequence[Reading]]) -> list[Reading]:
    """Each rank scores span tokens by its own heads. The others read nothing else."""
    theirs = [(each for each in readings if isinstance(each, SpanScores)) for readings in others]

    def summed(scores: SpanScores) -> SpanScores:
        return SpanScores(sum((next(each).values for each in theirs), scores.values))

    return [summed(each) if isinstance(each, SpanScores) else each for each in own]


class GroupCopier:
    """The other ranks finish each step before the first does, so their copies need no ordering."""

    def __init__(self, own: Copier, workers: WorkerGroup, shape: KVShape) -> None:
        self.shape = shape
        self._own, self._workers = own, workers
        self._line = threading.Lock()
        held = [shard.kv_heads(shape.kv_heads) for shard in Shard(0, workers.others.stop).all]
        self._heads = [slice(heads.start, heads.stop) for heads in held]
        self._distinct = [rank for rank in workers.others if held[rank] != held[rank - 1]]

    def read(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        def gather() -> Bytes:
            data = empty_bytes(self.shape, tokens)
            data[:, :, self._heads[0]] = read_own()
            with self._line:
                self._workers.send(
                    "copies", dict.fromkeys(self._distinct, ReadPages(pages, tokens))
                )
                for rank in self._distinct:
                    data[:, :, self._heads[rank]] = self._workers.receive("copies", rank)
            return data

        read_own = self._own.read(pages, tokens)
        return gather

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        data = self.read(pages, tokens)()
        return lambda: data

    def write(self, loads: Loads) -> Callable[[], None]:
        def share_of(rank: int) -> Loads:
            return [(data[:, :, self._heads[rank]], pages) for data, pages in loads]

        def scatter() -> None:
            write_own()
            shares = {rank: WritePages(share_of(rank)) for rank in self._workers.others}
            with self._line:
                self._workers.send("copies", shares)
                for rank in shares:
                    self._workers.receive("copies", rank)

        write_own = self._own.write(share_of(0))
        return scatter
