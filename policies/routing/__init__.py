"""Which replica should take a request."""

from affix.policies.plugins import construct, find_class
from affix.policies.routing.fleet import Fleet, Ticket
from affix.policies.routing.rules import Dynamo, LeastLoaded, PrefixAffinity, RoundRobin, SGLang
from affix.policies.routing.soonest import Soonest
from affix.policies.routing.views import Choice, Demand, FleetView, ReplicaView, Router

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
    "ttft": Soonest,
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "prefix": PrefixAffinity,
    "dynamo": Dynamo,
    "sglang": SGLang,
}


def make_router(name: str) -> Router:
    """Builds a built-in policy, an installed one, or `module:Class`. Raises `PolicyError`."""
    name = "prefix" if name == "prefix-only" else name
    cls: type[Router] = find_class(name, "routing", ROUTING_POLICIES, Router)
    return construct(name, cls)
