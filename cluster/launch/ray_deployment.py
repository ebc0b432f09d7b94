"""Puts `affix serve`'s decoders on a Ray cluster, and takes them off again."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

import ray
from ray import serve
from ray.exceptions import AuthenticationError

from affix.actors.node_store.client import shutdown_stores
from affix.actors.registry import actor as registry_actor
from affix.actors.replica import decoder
from affix.actors.serve_internals import running_replicas
from affix.cluster.application import decoders
from affix.cluster.launch.ray_local import private_ray_lives
from affix.cluster.settings import Settings

logger = logging.getLogger(__name__)

_REMOVAL_SECONDS = 30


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
        if reason := decoder.refusal_in(message):
            raise ValueError(reason)
        if application.status == "DEPLOY_FAILED":
            raise ValueError(f"the replicas can't start: {message.strip().splitlines()[-1]}")
        running = running_replicas(status)
        return f"{running} of {self._settings.replicas} replicas up. {message}".splitlines()[
            0
        ].strip()

    def _check_name_is_free(self) -> None:
        scope = decoder.scope_of(self._name)
        application = serve.status().applications.get(self._name)
        taken = bool(application and set(application.deployments) - {decoder.DEPLOYMENT})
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
