"""A replica's ranks after the first, as actors in its placement group."""

from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from affix.engine.errors import ModelError
from affix.utils.logs import configure_logging

if TYPE_CHECKING:
    import torch

# Ray reports a crash for a rank that exits before it is killed.
_LINGER_SECONDS = 3


class Rank:
    def follow(self, address: str, rank: int, device: str, logs: tuple[str, str]) -> None:
        from affix.engine.parallel.worker import run_worker

        configure_logging(*logs)
        run_worker(address, rank, device, _LINGER_SECONDS)


class RankActors:
    """A `Launcher`. Bundle 0 is the replica's own, and the actors die with it."""

    def __init__(self, log_level: str, log_format: str) -> None:
        self._logs = log_level, log_format
        self._group = ray.util.get_current_placement_group()
        self._actors: list[Any] = []
        self._lives: list[Any] = []

    def start(self, address: str, rank: int, first: "torch.device") -> None:
        assert self._group
        bundle = self._group.bundle_specs[rank]
        actor = ray.remote(Rank).options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
        )
        self._actors.append(actor.remote())
        # Ray shows each actor its own GPU alone.
        self._lives.append(self._actors[-1].follow.remote(address, rank, first.type, self._logs))

    def check(self) -> None:
        try:
            ray.get(ray.wait(self._lives, timeout=0)[0])
        except RayError as error:
            raise ModelError(f"a rank can't start: {error}") from None

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
