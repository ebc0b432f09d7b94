"""The first rank's executor, which has the others run each plan with it."""

import weakref
from collections.abc import Callable, Sequence

import torch

from affix.engine.errors import ModelError
from affix.engine.execution.executor import Executor
from affix.engine.execution.plan import Reading, SpanScores, StepPlan, StepResult
from affix.engine.execution.setup import Setup
from affix.engine.models.sharding import Shard
from affix.engine.parallel.collectives import DistributedRanks, open_meeting_place
from affix.engine.parallel.copier import TeamCopier
from affix.engine.parallel.launcher import Launcher
from affix.engine.parallel.messages import Assignment
from affix.engine.parallel.team import RankLostError, Team
from affix.kvstore.transfer.copier import Copier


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
        self._team = team = Team(size, launcher)
        self._whole_shape = setup.spec.kv_shape(setup.kv_dtype)
        weakref.finalize(self, team.lose, "the engine is gone")
        team.on_loss.append(on_loss)
        try:
            team.start(device)
            self._meeting_place = open_meeting_place()
            threads, port = torch.get_num_threads(), self._meeting_place.port
            team.tell_all(Assignment(setup, size, threads, port))
            ranks = DistributedRanks(port, Shard(0, size), device)
            team.on_loss.append(ranks.abort)
            model, pages = setup.load(device, ranks)
            team.tell_all(pages := min(pages, *team.hear_all()))
            super().__init__(model, setup.kv_dtype, pages, setup.page_size)
        except BaseException as error:
            self.close()
            if isinstance(error, RankLostError):
                raise ModelError(f"{setup.spec.name} can't be loaded: {error}") from None
            raise

    @property
    def lost(self) -> Exception | None:
        return self._team.lost

    def execute(self, plan: StepPlan) -> StepResult:
        """Any failure is the last, since the ranks would no longer be in step."""
        try:
            self._team.tell_all(plan)
            readings, seconds = super().execute(plan)
            others = self._team.hear_all()
        except BaseException as error:
            self._team.lose(f"a step failed on one of the ranks: {error!r}")
            raise
        chunks = zip(readings, *others, strict=True)
        return StepResult([_with_all_scores(own, theirs) for own, *theirs in chunks], seconds)

    def synchronize(self) -> None:
        if self.lost:
            raise self.lost
        super().synchronize()

    def copier(self) -> Copier:
        return TeamCopier(super().copier(), self._team, self._whole_shape)

    def close(self) -> None:
        self._team.lose("the engine was closed")


def _with_all_scores(own: Sequence[Reading], others: Sequence[Sequence[Reading]]) -> list[Reading]:
    """Each rank scores span tokens by its own heads. The others read nothing else."""
    theirs = [(each for each in readings if isinstance(each, SpanScores)) for readings in others]

    def summed(scores: SpanScores) -> SpanScores:
        return SpanScores(sum((next(each).values for each in theirs), scores.values))

    return [summed(each) if isinstance(each, SpanScores) else each for each in own]
