"""The Ray Serve application. `affix.cluster.application:build` is its import path."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any, cast

import ray
from ray import serve
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy
from starlette.types import ASGIApp

from affix.actors.node_store.actor import StoreSettings
from affix.actors.replica import decoder
from affix.actors.serve_internals import keep_replica_on_loopback, proxy_host
from affix.cluster.launch import handover
from affix.cluster.launch.preflight import check_settings
from affix.cluster.settings import Settings
from affix.engine.text.template import read_chat_template
from affix.policies import DEFAULT_EVICTION
from affix.utils.logs import configure_logging

__all__ = ["build"]

# What a replica gets after draining, to write what it has queued to the lower tiers.
_CLOSING_SECONDS = 20


def build(args: Mapping[str, object] | None = None) -> serve.Application:
    """Ingresses behind Serve's proxies, and the decoders. `args` are `affix serve`'s options."""
    settings = Settings.load(args or {})
    check_settings(settings)
    ingress = serve.deployment(serve.ingress()(IngressReplica)).options(
        name="Ingress",
        # The router bounds the queue, and can say so with a 429.
        max_ongoing_requests=100_000,
        num_replicas=settings.ingresses,
        **_ingress_placement(settings.ingress_resource),
        **_lifecycle(settings),
    )
    replicas = decoders(settings, inherited=handover.inherited_replicas(settings))
    return cast(serve.Application, ingress.bind(settings, replicas))


def decoders(
    settings: Settings, import_paths: tuple[str, ...] = (), inherited: int = 0
) -> serve.Application:
    """The decoder replicas alone, for an ingress that runs elsewhere."""
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and _cluster_has_gpus())
    eviction = settings.eviction or DEFAULT_EVICTION
    config = decoder.DecoderConfig(
        engine={
            "model": settings.model,
            "revision": settings.revision,
            "device": "cuda" if on_gpu else "cpu",
            "dtype": settings.dtype,
            "quantization": settings.quantization,
            "kv_dtype": settings.kv_dtype,
            "speculative_tokens": settings.speculative_tokens,
            "device_cache": settings.device_cache,
            "max_model_len": settings.max_model_len,
            "eviction": eviction,
            "kv_ttl": settings.kv_ttl,
            "threads": settings.threads,
            "tensor_parallel_size": settings.tensor_parallel_size,
            "chat_template": read_chat_template(settings.chat_template),
        },
        store=StoreSettings(
            settings.name,
            settings.host_cache,
            settings.disk_cache,
            settings.state_folder / "kv",
            eviction,
            settings.kv_ttl,
        ),
        model_tag=settings.model_tag,
        most_replicas=settings.most_replicas,
        drain_seconds=settings.drain_timeout,
        log_level=settings.log_level,
        log_format=settings.log_format,
        import_paths=import_paths,
    )
    with warnings.catch_warnings():
        # About metrics_interval_s, which nothing replaces yet.
        warnings.simplefilter("ignore", DeprecationWarning)
        deployment = serve.deployment(decoder.Decoder).options(
            name=decoder.DEPLOYMENT,
            **_placement(settings, on_gpu),
            **_scale(settings, inherited),
            **_lifecycle(settings),
        )
        return deployment.bind(config)


class IngressReplica:
    async def __init__(self, settings: Settings, decoders: object) -> None:  # type: ignore[misc]
        # Imported here, so that building the application doesn't load the API and tokenizers.
        from affix.cluster.ingress import open_ingress

        keep_replica_on_loopback()
        configure_logging(settings.log_level, settings.log_format)
        self._resources = contextlib.AsyncExitStack()
        settings.check_exposure(proxy_host())
        application = serve.get_replica_context().app_name
        self._ingress = await self._resources.enter_async_context(
            open_ingress(settings, application)
        )
        await self._resources.enter_async_context(
            handover.announcing_replicas(settings, lambda: len(self._ingress.router.serving))
        )

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._ingress.app

    async def __del__(self) -> None:
        await self._resources.aclose()


def _ingress_placement(resource: str | None) -> dict[str, Any]:
    if resource is None:
        return {"ray_actor_options": {"num_cpus": 0}}
    options = {"num_cpus": 0, "resources": {resource: 0.001}}
    return {"ray_actor_options": options, "max_replicas_per_node": 1}


def _placement(settings: Settings, on_gpu: bool) -> dict[str, Any]:
    cpus, ranks = settings.threads or 1, settings.tensor_parallel_size
    options: dict[str, Any] = {"ray_actor_options": {"num_cpus": cpus, "num_gpus": int(on_gpu)}}
    if ranks > 1:
        # On one node: ranks meet twice in every layer, and no network keeps up with that.
        bundle = {"CPU": cpus, "GPU": 1} if on_gpu else {"CPU": cpus}
        options |= {
            "placement_group_bundles": [bundle] * ranks,
            "placement_group_strategy": "STRICT_PACK",
        }
    return options


def _lifecycle(settings: Settings) -> dict[str, Any]:
    return {
        "health_check_period_s": 2,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": settings.drain_timeout + _CLOSING_SECONDS,
        "logging_config": {"enable_access_log": False},
    }


def _scale(settings: Settings, inherited: int) -> dict[str, Any]:
    if settings.most_replicas == settings.replicas:
        return {"num_replicas": settings.replicas}
    window = min(max(settings.scale_up_delay, 2), 30)
    initial = inherited if inherited > settings.replicas else None
    policy = handover.replicas_after_handover if initial else decoder.replicas_for_load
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


def _cluster_has_gpus() -> bool:
    return bool(ray.is_initialized() and ray.cluster_resources().get("GPU"))
