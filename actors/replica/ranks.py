"""A replica's ranks after the first, as actors in its placement group."""

from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from affix.actors.logs import configure_logging
from affix.engine.errors import ModelError

if TYPE_CHECKING:
    import torch


class Rank:
    def follow(self, address: str, rank: int, device: str, log_level: str) -> None:
        from affix.engine.parallel.follower import follow

        configure_logging(log_level)
        follow(address, rank, device)


class RankActors:
    """A `Launcher`. Bundle 0 is the replica's own, and the actors die with it."""

    def __init__(self, log_level: str) -> None:
        self._log_level = log_level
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
        self._lives.append(
            self._actors[-1].follow.remote(address, rank, first.type, self._log_level)
        )

    def check(self) -> None:
        try:
            ray.get(ray.wait(self._lives, timeout=0)[0])
        except RayError as error:
            raise ModelError(f"a rank can't start: {error}") from None

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
