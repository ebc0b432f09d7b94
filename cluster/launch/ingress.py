"""The HTTP API joined to an application's replicas, registry and stores."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any, cast

import ray
from ray import serve
from starlette.types import ASGIApp

from affix.actors.node_store.client import StoreGroup
from affix.actors.registry import open_registry
from affix.actors.registry.actor import RemoteRegistry
from affix.actors.replica import decoder
from affix.actors.serve_internals import watch_replicas
from affix.cluster.api import ApiOptions, create_app
from affix.cluster.catalog.catalog import Catalog
from affix.cluster.launch import handover
from affix.cluster.launch.settings import Settings
from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.interface import Backend
from affix.cluster.routing.pooling import PoolingModel
from affix.cluster.routing.recording import RecordingBackend
from affix.cluster.routing.router import RequestRouter
from affix.engine.models.checkpoint import inspect_model
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.template import read_chat_template
from affix.policies.routing import DEFAULT_ROUTING


@dataclass(frozen=True)
class Ingress:
    app: ASGIApp
    router: RequestRouter


@contextlib.asynccontextmanager
async def open_ingress(
    settings: Settings, application: str, alone: bool = False
) -> AsyncIterator[Ingress]:
    """Enters once a replica has connected, which may take as long as loading the model.

    One that is `alone` on a private cluster opens the registry itself, which saves each request a
    call to an actor.
    """
    scope = decoder.scope_of(application)
    async with contextlib.AsyncExitStack() as stack:
        where = settings.state_folder, settings.registry_url, scope
        registry = open_registry(*where) if alone else RemoteRegistry(*where)
        stack.callback(registry.close)
        stores = None
        if settings.host_cache or settings.disk_cache:
            stores = stack.enter_context(contextlib.closing(StoreGroup(scope)))
        router = RequestRouter(
            settings.routing or DEFAULT_ROUTING,
            max_queue=settings.max_queue,
            wait_seconds=settings.replica_wait,
            holders=stores.holders if stores else None,
            tls=settings.link_tls,
        )
        stack.push_async_callback(router.close)

        def follow(replicas: dict[str, dict[str, Any]]) -> None:
            router.update(decoder.addresses(replicas, settings.model_tag))

        stack.callback(watch_replicas(application, decoder.DEPLOYMENT, follow))
        prompts = await asyncio.to_thread(_prompt_builder, settings)

        backend: Backend = RoutedBackend(
            router, await router.info(), stores, settings.host_cache > 0
        )
        if settings.record_trace:
            recorder = RecordingBackend(backend, settings.record_trace)
            backend = cast(Backend, stack.enter_context(contextlib.closing(recorder)))
        cluster = ray.get_runtime_context().get_session_name()
        catalog = Catalog(registry, backend, prompts, group=cluster)
        catalog.start()
        if stores:
            catalog.keep_auditing(stores.audit)
        stack.push_async_callback(catalog.close)
        await catalog.adapters.fix(settings.lora_modules or {})
        pooling = {
            task: await _pooling_model(settings, application, task)
            for task in settings.pooling_models
        }
        outnumbered = await stack.enter_async_context(
            handover.announcing_replicas(settings, cluster, lambda: len(router.serving))
        )
        options = replace(_api_options(settings), pooling=pooling, outnumbered=outnumbered)
        tracer = None
        if settings.otlp_endpoint:
            from affix.cluster.api.tracing import Tracing

            tracing = Tracing(str(settings.otlp_endpoint), options.model_name)
            stack.push_async_callback(asyncio.to_thread, tracing.close)
            tracer = tracing.record
        yield Ingress(create_app(backend, prompts, catalog, options, tracer), router)


async def _pooling_model(settings: Settings, application: str, task: str) -> PoolingModel:
    handle: Any = await asyncio.to_thread(serve.get_deployment_handle, task, application)
    name, most = settings.pooling_models[task], await handle.max_tokens.remote()
    return PoolingModel(name, most, handle, settings.max_queue, settings.replica_wait)


def _prompt_builder(settings: Settings) -> PromptBuilder:
    spec = inspect_model(settings.model, settings.revision).for_context(settings.max_model_len)
    return PromptBuilder(spec, read_chat_template(settings.chat_template))


def _api_options(settings: Settings) -> ApiOptions:
    return ApiOptions(
        model_name=settings.served_model_name or settings.model,
        api_key=settings.api_key,
        keys_file=settings.keys_file,
        allowed_hosts=settings.allowed_hosts or (("*",) if settings.allow_no_key else ()),
        allowed_origins=settings.allowed_origins,
        image_hosts=settings.image_hosts,
        anchor_ratio=settings.anchor_ratio,
        reasoning_parser=settings.reasoning_parser,
        reasoning_effort=settings.reasoning_effort,
        response_store_bytes=settings.response_store,
        response_ttl=settings.response_ttl,
        max_body_bytes=settings.max_body_size,
        generation_config=settings.generation_config == "auto",
        several_ingresses=settings.several_ingresses,
    )
