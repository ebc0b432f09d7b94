"""The routes that tell what is served and how it is doing."""

from collections import Counter, defaultdict
from dataclasses import asdict

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import PlainTextResponse, Response

from affix.cluster.api.bodies import Json
from affix.cluster.api.models import describe_model
from affix.cluster.api.service import Service, service_of
from affix.cluster.catalog.residency import TIERS
from affix.cluster.routing.interface import ClusterState, ReplicaState, UnavailableError
from affix.engine.status import Savings

router = APIRouter(tags=["monitoring"])


@router.get("/health")
async def ready(http: Request) -> Json:
    service = service_of(http)
    if not await service.backend.ready():
        raise UnavailableError("no replica is ready")
    # Still 200: it answers prompts, and deletions must reach it.
    return {"status": "ready"} | ({"registry": "full"} if service.catalog.storage.full else {})


@router.get("/health/startup")
async def started(http: Request) -> Json:
    if service_of(http).options.outnumbered():
        raise UnavailableError("another cluster on this registry has more replicas")
    return await ready(http)


@router.get("/health/live")
async def live() -> Json:
    return {"status": "live"}


@router.get("/version")
async def get_version(http: Request) -> Json:
    return {"version": http.app.version}


@router.get("/v1/cluster")
async def get_cluster(http: Request) -> Json:
    service = service_of(http)
    state, info = await service.backend.state(), service.backend.info
    hardware = (
        "device",
        "dtype",
        "quantization",
        "kv_dtype",
        "page_size",
        "kv_bytes_per_token",
        "tensor_parallel_size",
    )
    return {
        "model": {
            **describe_model(service),
            **{name: getattr(info, name) for name in hardware},
            "unit_bytes": {name: size for name, size in info.unit_bytes.items() if size},
            "request_defaults": dict(service.request_defaults),
        },
        "replicas": [_replica(replica) for replica in state.replicas],
        "tiers": [asdict(tier) for tier in state.tiers],
        "registry": _registry(service),
        "routing": service.metrics.decisions(),
        "ingresses": _ingresses(service),
        "cache": _hits(state),
        "tenants": _tenants(state),
    }


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(http: Request) -> Response:
    service = service_of(http)
    try:
        state = await service.backend.state()
    except UnavailableError:
        # An outage is when the error counts are wanted most.
        state = ClusterState([], [])
    return Response(
        await service.metrics.render(state, _registry(service)), media_type=CONTENT_TYPE_PLAIN_0_0_4
    )


def _registry(service: Service) -> dict[str, int]:
    storage = service.catalog.storage
    used, capacity = storage.space
    return {"used_bytes": used, "capacity_bytes": capacity, "full": storage.full}


def _ingresses(service: Service) -> list[Json]:
    peers = service.catalog.peers
    return [
        {"id": id, **process, "reconciler": id == peers.leader, "answering": id == peers.id}
        for id, process in sorted(peers.heard("process").items())
    ]


def _replica(replica: ReplicaState) -> Json:
    stats = replica.stats
    return {
        "id": replica.id,
        "pid": replica.pid,
        "node": replica.node,
        "kernels": replica.kernels,
        "running": stats.running,
        "waiting": stats.waiting,
        "queued_tokens": stats.queued_tokens,
        **{name: asdict(pool) for name, pool in stats.pools.items()},
        "spans": replica.spans,
        "eviction": asdict(stats.eviction),
    }


def _hits(state: ClusterState) -> Json:
    counters = [replica.stats.counters for replica in state.replicas]
    queried = sum(counter.queried_tokens for counter in counters)
    hits: Counter[str] = sum((counter.hit_tokens for counter in counters), Counter())
    return {
        "queried_tokens": queried,
        "hit_tokens": {tier: hits[tier] for tier in TIERS},
        "hit_rate": hits.total() / queried if queried else 0.0,
    }


def _tenants(state: ClusterState) -> list[Json]:
    totals = defaultdict[str, Savings](Savings)
    for replica in state.replicas:
        for tenant, savings in replica.stats.counters.savings.items():
            totals[tenant] += savings
    return [
        {
            "tenant": tenant,
            "prompt_tokens": total.prompt_tokens,
            "span_hit_tokens": total.span_tokens,
            "prefix_hit_tokens": total.prefix_tokens,
            "prefill_seconds_saved": total.seconds,
            "discoverable_tokens": total.discoverable_tokens,
        }
        for tenant, total in sorted(totals.items())
    ]
