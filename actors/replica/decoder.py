"""The decoder replica: an engine whose life Serve manages, and which ingresses reach directly."""

import asyncio
import contextlib
import gc
import importlib
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil
import ray
from ray import serve

from affix.actors.node_store.actor import StoreSettings
from affix.actors.node_store.client import StoreClient, shutdown_stores
from affix.actors.node_store.watch import start_store
from affix.actors.replica.link import Address, check_tls
from affix.actors.replica.ranks import RankActors
from affix.actors.replica.server import ReplicaServer
from affix.actors.serve_internals import keep_replica_on_loopback, node_address, running_replicas
from affix.engine.errors import ModelError
from affix.utils.logs import configure_logging

DEPLOYMENT = "Decoder"
LOAD_METRIC = "requests"

_REFUSAL = "the replica refused to start: "


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    engine: Mapping[str, Any]
    """Keyword arguments for `Engine`."""
    store: StoreSettings
    """Its scope is replaced by the application's name, which only Serve knows."""
    model_tag: str
    """Lets an ingress pass over the replicas of another model, as during an upgrade in place."""
    most_replicas: int
    drain_seconds: float
    log_level: str
    log_format: str = "text"
    import_paths: tuple[str, ...] = ()
    """Where else to look for a policy given as module:Class."""
    link_tls: Path | None = None


class Decoder:
    async def __init__(self, config: DecoderConfig, *poolers: object) -> None:  # type: ignore[misc]
        """It never calls `poolers`, but an application holds only what its root is given."""
        keep_replica_on_loopback()
        configure_logging(config.log_level, config.log_format)
        sys.path += [path for path in config.import_paths if path not in sys.path]
        context = serve.get_replica_context()
        self._config = config
        self._application = context.app_name
        self._resources = contextlib.ExitStack()
        self._server: ReplicaServer | None = None
        gc.disable()  # Imports make no garbage, yet collecting would take a quarter of their time.
        try:
            if config.link_tls:
                await check_tls(config.link_tls)
            self._start_engine()
        except (ValueError, OSError, MemoryError) as error:
            self._resources.close()
            raise refusal(str(error)) from None
        # A full collection of all that torch and transformers hold would stall every stream.
        gc.freeze()
        node = ray.get_runtime_context().get_node_id()
        self._server = ReplicaServer(self._engine, context.replica_tag, node)
        self._address = await self._server.listen(node_address(), config.link_tls)

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"model": self._config.model_tag, "address": asdict(self._address)}

    async def record_autoscaling_stats(self) -> dict[str, float]:
        stats = self._engine.stats()
        return {LOAD_METRIC: stats.running + stats.waiting}

    async def check_health(self) -> None:
        self._engine.check_health()

    async def __del__(self) -> None:
        """Serve calls this after it has told the ingress to send nothing more."""
        if self._server:
            await self._server.close(self._config.drain_seconds)
        await asyncio.to_thread(self._resources.close)
        await asyncio.to_thread(self._stop_stores_with_application)

    def _start_engine(self) -> None:
        settings = replace(self._config.store, scope=scope_of(self._application))
        node = ray.get_runtime_context().get_node_id()
        if settings.host_bytes or settings.disk_bytes:
            start_store(settings, node)  # It starts while torch is imported.
        # Imported here, so that the ingress and Serve's controller load this module without torch.
        from affix.engine import Engine
        from affix.engine.async_engine import AsyncEngine

        importlib.import_module("transformers.configuration_utils")
        gc.freeze()
        gc.enable()  # Loading may leave tensors in cycles.
        options = dict(self._config.engine)
        ranks = options.get("tensor_parallel_size", 1)
        share = max(1, _share_of_cores(self._config.most_replicas) // ranks)
        options["threads"] = options.get("threads") or share
        if ranks > 1:
            options["launcher"] = RankActors(self._config.log_level, self._config.log_format)
        if settings.host_bytes or settings.disk_bytes:
            options["store"] = StoreClient(settings)
            self._resources.callback(options["store"].close)
        engine = Engine(**options)
        try:
            self._engine = AsyncEngine(engine, warm_up=True)
        except Exception as error:
            raise ModelError(f"the model loaded, but can't run: {error!r}") from error
        self._resources.callback(self._engine.close)

    def _stop_stores_with_application(self) -> None:
        application = serve.status().applications.get(self._application)
        if application is None or application.status == "DELETING":
            replicas = application.deployments.get(DEPLOYMENT) if application else None
            if not running_replicas(replicas):
                shutdown_stores(scope_of(self._application))


def scope_of(application: str) -> str:
    """What keeps an application's registry and stores apart from any other's."""
    return quote(application, safe="")


def addresses(replicas: Mapping[str, Mapping[str, Any]], model_tag: str) -> dict[str, Address]:
    """Reads the metadata of the replicas that serve this model."""
    ours = {id: metadata for id, metadata in replicas.items() if metadata.get("model") == model_tag}
    return {id: Address(**metadata["address"]) for id, metadata in ours.items()}


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(_REFUSAL + " ".join(reason.split()))


def refusal_in(status_message: str) -> str | None:
    """The reason that a replica gave for not starting, without Serve's tracebacks around it."""
    found = re.findall(rf"RuntimeError: {_REFUSAL}(.*)", status_message)
    return found[-1] if found else None


def _share_of_cores(most_replicas: int) -> int:
    listed = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in listed if node["Alive"]}
    cores = nodes[ray.get_runtime_context().get_node_id()]
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    sharing = math.ceil(most_replicas / max(1, sum(map(bool, nodes.values()))))
    return max(1, int(cores) // sharing)
