"""The decoders as a Serve deployment, which `affix serve` puts on a Ray cluster and takes off."""

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve
from ray.exceptions import AuthenticationError

from affix.actors.node_store.actor import StoreSettings
from affix.actors.node_store.client import shutdown_stores
from affix.actors.pooler import Pooler
from affix.actors.registry import actor as registry_actor
from affix.actors.replica import decoder
from affix.actors.serve_internals import running_replicas
from affix.cluster.launch import scaling
from affix.cluster.launch.ray_local import private_ray_lives
from affix.cluster.launch.settings import Settings
from affix.engine.text.template import read_chat_template
from affix.policies import DEFAULT_EVICTION

logger = logging.getLogger(__name__)

_REMOVAL_SECONDS = 30
# What a replica gets after draining, to write what it has queued to the lower tiers.
_CLOSING_SECONDS = 20


@contextlib.contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Connects to a cluster that this machine is a node of."""
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, AuthenticationError) as error:
        raise ConnectionError(f"can't join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def start_serve() -> None:
    """Does nothing where Serve is running."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled")


class DecoderDeployment:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._name = settings.name

    def __enter__(self) -> "DecoderDeployment":
        self._check_name_is_free()
        try:
            self._deploy()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        # A signal sent to the whole process group may have ended Ray already, and calls then hang.
        remover = threading.Thread(target=self._remove, daemon=True)
        remover.start()
        for _ in range(10 * _REMOVAL_SECONDS):
            remover.join(0.1)
            if not remover.is_alive() or not (self._settings.ray_address or private_ray_lives()):
                return

    def check(self) -> str:
        """Says how far the replicas have come. Raises ValueError if they can't start."""
        application = serve.status().applications.get(self._name)
        status = application.deployments.get(decoder.DEPLOYMENT) if application else None
        if not application or not status:
            return "waiting for Serve"
        message = status.message or application.message
        messages = (each.message for each in application.deployments.values())
        if reason := decoder.refusal_in("\n".join([*messages, message])):
            raise ValueError(reason)
        if application.status == "DEPLOY_FAILED":
            raise ValueError(f"the replicas can't start: {message.strip().splitlines()[-1]}")
        progress = f"{running_replicas(status)} of {self._settings.replicas} replicas up. {message}"
        return progress.splitlines()[0].strip()

    def _check_name_is_free(self) -> None:
        scope = decoder.scope_of(self._name)
        application = serve.status().applications.get(self._name)
        ours = {decoder.DEPLOYMENT, "embedding", "rerank"}
        taken = bool(application and set(application.deployments) - ours)
        # A registry lives exactly as long as its ingress, however that ends.
        with contextlib.suppress(ValueError):
            taken = taken or bool(ray.get_actor(registry_actor.ACTOR_NAME, scope))
        if taken:
            raise FileExistsError(
                f"a server named {self._name!r} is running on this Ray cluster; "
                "give this one another with --name"
            )
        if self._settings.ray_address and self._settings.redis_url:
            # Redis needs no actor, so an idle one holds the name.
            self._claim = registry_actor.RemoteRegistry(self._settings.state_folder, None, scope)

    def _deploy(self) -> None:
        start_serve()
        application = decoders(self._settings, import_paths=(os.getcwd(),))
        target = serve.RunTarget(application, name=self._name, route_prefix=None)
        serve.run_many([target], wait_for_applications_running=False)

    def _remove(self) -> None:
        try:
            serve.delete(self._name)
            shutdown_stores(decoder.scope_of(self._name))
            status = serve.status()
            if self._settings.ray_address and not (status.applications or status.proxies):
                serve.shutdown()  # type: ignore[no-untyped-call]
        except Exception as error:
            logger.debug("Ray went before the application could be deleted: %r", error)


def decoders(
    settings: Settings, import_paths: tuple[str, ...] = (), inherited: int = 0
) -> serve.Application:
    """All but the ingress, which may run elsewhere."""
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
            "max_loras": settings.max_loras,
            "device_cache": settings.device_cache,
            "max_model_len": settings.max_model_len,
            "eviction": eviction,
            "kv_ttl": settings.kv_ttl,
            "calibration": settings.calibration,
            "discover": settings.discover,
            "discovery_ttl": settings.discovery_ttl,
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
        link_tls=settings.link_tls,
    )
    with warnings.catch_warnings():
        # About metrics_interval_s, which nothing replaces yet.
        warnings.simplefilter("ignore", DeprecationWarning)
        deployment = serve.deployment(decoder.Decoder).options(
            name=decoder.DEPLOYMENT,
            **_placement(settings, on_gpu),
            **scaling.for_decoders(settings, inherited),
            **lifecycle(settings),
        )
        return deployment.bind(config, *_poolers(settings))


def _poolers(settings: Settings) -> Iterator[serve.Application]:
    # They work in short bursts, so they reserve no core. The ingress bounds their queues.
    options = lifecycle(settings)
    options.update(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=64)
    for task, name in settings.pooling_models.items():
        deployment = serve.deployment(Pooler).options(name=task, **options)
        yield deployment.bind(task, name, settings.threads)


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
    elif settings.every_node:
        options["max_replicas_per_node"] = 1
    return options


def lifecycle(settings: Settings) -> dict[str, Any]:
    return {
        "health_check_period_s": 2,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": settings.drain_timeout + _CLOSING_SECONDS,
        "logging_config": {"enable_access_log": False},
    }


def _cluster_has_gpus() -> bool:
    return bool(ray.is_initialized() and ray.cluster_resources().get("GPU"))
