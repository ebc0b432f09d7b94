"""The life of `affix serve`: checks, Ray, replicas, HTTP, and the same backwards.

Ingresses run here, or in actors beside it, rather than behind Serve's proxy. That saves every
request and every streamed chunk a hop.
"""

import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from affix.cluster.launch import preflight, ray_local
from affix.cluster.launch.http_server import HttpServer, unshared_port
from affix.cluster.launch.settings import Settings
from affix.engine.status import EngineInfo
from affix.utils.logs import JsonFormatter, configure_logging

if TYPE_CHECKING:
    from affix.cluster.launch.ingress import Ingress
    from affix.cluster.launch.ray_deployment import DecoderDeployment

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STATUS_SECONDS = 15


@contextlib.contextmanager
def running_server(settings: Settings) -> Iterator[str]:
    """Serves for the length of the block, and gives the URL. Enter it on the main thread.

    Until it has stopped, SIGTERM and SIGHUP raise KeyboardInterrupt, as Ctrl-C does.
    """
    progress = _progress_printer(settings.log_format)
    _interrupt_on_signals()
    configure_logging(settings.log_level, settings.log_format)
    if settings.log_format == "json":  # Or Ray puts a replica's name before each of its lines.
        os.environ.setdefault("RAY_DISABLE_WORKER_LOG_PREFIX", "1")
    settings.check_exposure(settings.host)
    if settings.every_node:
        raise ValueError("--every-node is for a Serve application; here, give --replicas")
    preflight.check_settings(settings)
    http = HttpServer(settings.drain_timeout)
    http.listen(settings.host, unshared_port(settings.host, settings.port), settings.ingresses > 1)
    preflight.check_surroundings(settings)
    gc.disable()  # Imports make no garbage, yet collecting would take a quarter of their time.
    with _ray_and_model(settings, progress) as settings:
        from affix.cluster.launch.more_ingresses import MoreIngresses
        from affix.cluster.launch.ray_deployment import DecoderDeployment

        progress(f"Loading the model on {settings.replicas} replica{'s' * (settings.replicas > 1)}")
        with DecoderDeployment(settings) as deployment, _ingress(settings, http) as opening:
            others = MoreIngresses(settings, http.port, (os.getcwd(),))
            _wait_until_ready(deployment, opening, settings.replicas, progress)
            others.listen()
            # What start-up made lives for good, and a full collection of it would stall a request.
            gc.freeze()
            gc.enable()
            http.app = opening.result().app
            progress(_how_it_runs(http.submit(opening.result().router.info()).result()))
            progress(f"Serving {settings.served_model_name or settings.model} at {http.url}")
            try:
                yield http.url
            finally:
                progress("Stopping")
                with others.draining():
                    http.drain()


@contextlib.contextmanager
def _ray_and_model(settings: Settings, progress: Callable[[str], None]) -> Iterator[Settings]:
    """Gives the settings as `prepare_model` settles them. A private Ray starts meanwhile."""
    progress(f"Reading {settings.model}")
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        if settings.ray_address:
            from affix.cluster.launch.ray_deployment import joined_ray

            settled = preflight.prepare_model(settings, progress)
            progress(f"Joining Ray at {settings.ray_address}")
            stack.enter_context(joined_ray(settings.ray_address))
            _interrupt_on_signals()  # Ray has put in a handler of its own.
        else:
            ray_local.prepare_environment()
            preparing = _in_background(lambda: preflight.prepare_model(settings, progress))
            progress("Starting Ray")
            stack.enter_context(_private_ray(settings))
            settled = preparing.result()
        yield settled


@contextlib.contextmanager
def _private_ray(settings: Settings) -> Iterator[None]:
    from affix.actors.node_store.actor import PLASMA_SHARE

    cpus = max(ray_local.usable_cpus(), (settings.threads or 1) * settings.most_ranks)
    memory = int(settings.host_cache / PLASMA_SHARE) + ray_local.DEFAULT_OBJECT_STORE
    with ray_local.local_ray(num_cpus=cpus, object_store_memory=memory, forward_logs=True):
        _interrupt_on_signals()  # Ray has put in a handler of its own.
        from affix.cluster.launch.ray_deployment import start_serve

        start_serve()
        yield


def _in_background(work: Callable[[], Settings]) -> Future[Settings]:
    """On a daemon thread, so that Ctrl-C needn't wait for a download."""

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    done = Future[Settings]()
    threading.Thread(target=run, name="affix-preflight", daemon=True).start()
    return done


@contextlib.contextmanager
def _ingress(settings: Settings, http: HttpServer) -> Iterator[Future["Ingress"]]:
    from affix.cluster.launch.ingress import open_ingress

    resources = contextlib.AsyncExitStack()
    alone = settings.ingresses == 1 and not settings.ray_address
    ingress = open_ingress(settings, settings.name, alone)
    opening = http.submit(resources.enter_async_context(ingress))
    try:
        yield opening
    finally:
        opening.cancel()
        wait([http.submit(resources.aclose())], timeout=10)


def _wait_until_ready(
    deployment: "DecoderDeployment",
    opening: Future["Ingress"],
    replicas: int,
    progress: Callable[[str], None],
) -> None:
    next_status = time.monotonic() + _STATUS_SECONDS
    while not (opening.done() and len(opening.result().router.replicas) >= replicas):
        state = deployment.check()
        if opening.done():
            opening.result().router.check_none_refused()
        if time.monotonic() > next_status:
            progress(f"Still loading: {state}")
            next_status += _STATUS_SECONDS
        time.sleep(0.1)


def _interrupt_on_signals() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, signal.default_int_handler)


def _progress_printer(log_format: str) -> Callable[[str], None]:
    started = time.monotonic()

    def progress(message: str) -> None:
        if log_format == "json":
            record = logging.LogRecord("affix.serve", logging.INFO, "", 0, message, None, None)
            line = JsonFormatter().format(record)
        else:
            line = f"[{time.monotonic() - started:5.1f} s] {message}"
        with contextlib.suppress(OSError):  # The terminal may be gone; stopping must go on.
            print(line, file=sys.stderr, flush=True)

    return progress


def _how_it_runs(info: EngineInfo) -> str:
    drafts = f"up to {info.speculative_tokens} tokens" if info.speculative_tokens else "off"
    ranks = f"; ranks: {info.tensor_parallel_size}" if info.tensor_parallel_size > 1 else ""
    calibration = f"; calibration: {info.calibration.hex()[:12]}" if info.calibration else ""
    return (
        f"Weights: {info.quantization or info.dtype}; KV: {info.kv_dtype}; "
        f"kernels: {info.kernels}; speculation: {drafts}{ranks}{calibration}"
    )
