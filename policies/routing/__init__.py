"""Which replica should take a request."""

from affix.policies.plugins import construct, find_class
from affix.policies.routing.fleet import Fleet, Ticket
from affix.policies.routing.routers import (
    Choice,
    Demand,
    Dynamo,
    FleetView,
    LeastLoaded,
    PrefixAffinity,
    ReplicaView,
    RoundRobin,
    Router,
    SGLang,
    TtftRouter,
)

__all__ = [
    "DEFAULT_ROUTING",
    "ROUTING_POLICIES",
    "Choice",
    "Demand",
    "Fleet",
    "FleetView",
    "ReplicaView",
    "Router",
    "Ticket",
    "make_router",
]

DEFAULT_ROUTING = "ttft"

ROUTING_POLICIES: dict[str, type[Router]] = {
    "ttft": TtftRouter,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "prefix": PrefixAffinity,
    "dynamo": Dynamo,
    "sglang": SGLang,
}


def make_router(name: str) -> Router:
    """Builds a built-in policy, an installed one, or `module:Class`. Raises `PolicyError`."""
    cls: type[Router] = find_class(name, "routing", ROUTING_POLICIES, Router)
    return construct(name, cls)
