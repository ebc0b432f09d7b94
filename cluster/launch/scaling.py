"""How many replicas Serve runs: a fixed number, enough for the load, or one for each node."""

import math
import time
from typing import Any

import ray
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy

from affix.actors.replica.decoder import LOAD_METRIC
from affix.cluster.launch.settings import Settings

_MOST_NODES = 10_000
_RECOUNT_SECONDS = 2


def for_decoders(settings: Settings, inherited: int) -> dict[str, Any]:
    if settings.every_node:
        return on_every_node("CPU")
    if settings.most_replicas == settings.replicas:
        return {"num_replicas": settings.replicas}
    window = min(max(settings.scale_up_delay, 2), 30)
    initial = inherited if inherited > settings.replicas else None
    policy = replicas_after_handover if initial else replicas_for_load
    config = AutoscalingConfig(
        initial_replicas=initial,
        min_replicas=settings.replicas,
        max_replicas=settings.most_replicas,
        target_ongoing_requests=settings.target_requests,
        upscale_delay_s=settings.scale_up_delay,
        downscale_delay_s=settings.scale_down_delay,
        look_back_period_s=window,
        metrics_interval_s=window / 3,
        policy=AutoscalingPolicy(policy_function=policy),  # type: ignore[no-untyped-call]
    )
    return {"autoscaling_config": config}


def on_every_node(resource: str) -> dict[str, Any]:
    """A deployment's options, for as many replicas as there are nodes with this resource."""
    policy = AutoscalingPolicy(  # type: ignore[no-untyped-call]
        policy_function=ReplicasForNodes, policy_kwargs={"resource": resource}
    )
    config = AutoscalingConfig(
        max_replicas=_MOST_NODES, upscale_delay_s=0, downscale_delay_s=0, policy=policy
    )
    return {"autoscaling_config": config}


def replicas_for_load(context: Any) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy, to which Serve adds the bounds and delays.

    Requests reach decoders without passing through Serve, so each reports its own count.
    """
    loads = (context.aggregated_metrics or {}).get(LOAD_METRIC)
    if not loads:
        return context.target_num_replicas, {}
    return math.ceil(sum(loads.values()) / context.config.target_ongoing_requests), {}


def replicas_after_handover(context: Any) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy, which gives up no replica until all have started.

    Until then there is no traffic, however long they take.
    """
    wanted, _ = replicas_for_load(context)
    target = context.target_num_replicas
    started = context.policy_state.get("started") or context.current_num_replicas >= target
    return wanted if started else max(wanted, target), {"started": started}


class ReplicasForNodes:
    """A node that is draining still counts, or Serve might stop another node's replica."""

    def __init__(self, resource: str) -> None:
        self._resource = resource
        self._counted_at, self._count = -math.inf, 0

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        if time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
            nodes = ray.nodes()  # type: ignore[no-untyped-call]
            self._count = sum(n["Alive"] and self._resource in n["Resources"] for n in nodes)
            self._counted_at = time.monotonic()
        return self._count, {}
