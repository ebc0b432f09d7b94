"""Which replica should take a request."""

from affix.policies.plugins import construct, find_class
from affix.policies.routing import routers
from affix.policies.routing.fleet import Fleet, Ticket
from affix.policies.routing.routers import Choice, Demand, FleetView, ReplicaView, Router

__all__ = ["Choice", "Demand", "Fleet", "FleetView", "ReplicaView", "Router", "Ticket"]

DEFAULT_ROUTING = "ttft"

ROUTING_POLICIES: dict[str, type[Router]] = {
    "ttft": routers.TtftRouter,
    "round-robin": routers.RoundRobin,
    "least-loaded": routers.LeastLoaded,
    "prefix": routers.PrefixAffinity,
    "dynamo": routers.Dynamo,
    "sglang": routers.SGLang,
}


def make_router(name: str) -> Router:
    """Builds a built-in policy, an installed one, or `module:Class`. Raises `PolicyError`."""
    cls: type[Router] = find_class(name, "routing", ROUTING_POLICIES, Router)
    return construct(name, cls)
