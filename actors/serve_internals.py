"""Every use of Ray Serve's private parts. They are why Ray's version is bounded so narrowly."""

import asyncio
import ipaddress
from collections.abc import Callable
from typing import Any

import ray
from ray.serve._private import replica
from ray.serve._private.common import DeploymentID, DeploymentTargetInfo, ReplicaState
from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
from ray.serve.context import _get_global_client
from ray.serve.schema import DeploymentStatusOverview


def node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor: Serve then binds a gRPC port, on every interface."""
    host = node_address()
    if ipaddress.ip_address(host).is_loopback:
        bind = vars(replica)["add_port_to_grpc_server"]
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        vars(replica)["add_port_to_grpc_server"] = lambda server, _: bind(server, address)


def watch_replicas(
    application: str, deployment: str, on_change: Callable[[dict[str, dict[str, Any]]], None]
) -> Callable[[], None]:
    """Follows the feed that Serve's own routers use. Returns a function that stops following it.

    `on_change` runs on this event loop, with the metadata of each running replica by its id. A
    replica leaves the feed as soon as Serve decides to stop it.
    """

    def update(targets: DeploymentTargetInfo) -> None:
        running = targets.running_replicas
        on_change({info.replica_id.unique_id: info.replica_metadata for info in running})

    key: Any = (LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(deployment, application))
    loop = asyncio.get_running_loop()
    return LongPollClient(_client()._controller, {key: update}, loop, f"affix/{application}").stop


def running_replicas(deployment: DeploymentStatusOverview | None) -> int:
    return deployment.replica_states.get(ReplicaState.RUNNING, 0) if deployment else 0


def proxy_host() -> str:
    """Where Serve's HTTP proxies listen."""
    return str(_client().http_config.host or "127.0.0.1")


def _client() -> Any:
    return _get_global_client()
