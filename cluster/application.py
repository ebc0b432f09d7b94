"""The Ray Serve application. `affix.cluster.application:build` is its import path."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

from ray import serve
from starlette.types import ASGIApp

from affix.actors.serve_internals import keep_replica_on_loopback, proxy_host
from affix.cluster.launch import handover
from affix.cluster.launch.preflight import check_settings
from affix.cluster.launch.ray_deployment import decoders, lifecycle
from affix.cluster.launch.scaling import on_every_node
from affix.cluster.launch.settings import Settings
from affix.utils.logs import configure_logging

__all__ = ["build"]


def build(args: Mapping[str, object] | None = None) -> serve.Application:
    """Ingresses behind Serve's proxies, and the decoders. `args` are `affix serve`'s options."""
    settings = Settings.load(args or {})
    check_settings(settings)
    ingress = serve.deployment(serve.ingress()(IngressReplica)).options(
        name="Ingress",
        # The router bounds the queue, and can say so with a 429.
        max_ongoing_requests=100_000,
        **_ingress_placement(settings),
        **lifecycle(settings),
    )
    replicas = decoders(settings, inherited=handover.inherited_replicas(settings))
    return cast(serve.Application, ingress.bind(settings, replicas))


class IngressReplica:
    async def __init__(self, settings: Settings, decoders: object) -> None:  # type: ignore[misc]
        # Imported here, so that building the application doesn't load the API and tokenizers.
        from affix.cluster.launch.ingress import open_ingress

        keep_replica_on_loopback()
        configure_logging(settings.log_level, settings.log_format)
        self._resources = contextlib.AsyncExitStack()
        settings.check_exposure(proxy_host())
        application = serve.get_replica_context().app_name
        self._ingress = await self._resources.enter_async_context(
            open_ingress(settings, application)
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._ingress.app

    async def __del__(self) -> None:
        await self._resources.aclose()


def _ingress_placement(settings: Settings) -> dict[str, Any]:
    count = {"num_replicas": settings.ingresses}
    if (resource := settings.ingress_resource) is None:
        return {"ray_actor_options": {"num_cpus": 0}, **count}
    return {
        "ray_actor_options": {"num_cpus": 0, "resources": {resource: 0.001}},
        "max_replicas_per_node": 1,
        **(on_every_node(resource) if settings.every_node else count),
    }
