"""Private Ray clusters on this machine, which listen on loopback and contact nothing else.

Left to itself, Ray binds every interface and probes cloud metadata addresses. Stopping that
takes some of its internals, so every local cluster starts here. Ray is imported late, because it
reads its environment on import.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

DEFAULT_OBJECT_STORE = 256 * 2**20
_PREFIX, _LOCK = "affix-", "in-use.lock"

_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this skips address discovery.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",  # Or two servers silently share a port.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, each worker would install anew.
}

# Each wake-up of an idle Ray process can stall all the threads of a CPU forward pass.
_QUIET = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # At Ray's default of 15, a decoder yields to every other process.
}

_PLAIN_LOGS = {
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    # Ray warns even of a thread that isn't the event loop's, which is where the stores wait.
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller trips Ray's own.
}


def prepare_environment() -> None:
    """Sets what a local cluster's processes, this one included, must find when they import Ray."""
    os.environ.update(_LOOPBACK_ONLY)
    for name, value in (_QUIET | _PLAIN_LOGS).items():
        os.environ.setdefault(name, value)
    if "RAY_AUTH_MODE" not in os.environ:
        # Loopback is open to the machine's other users, and Ray's ports run code.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))

    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    # In case Ray was imported first.
    ray_constants.ENABLE_RAY_CLUSTER = False
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def usable_cpus() -> int:
    """Within this process's affinity and its container's quota."""
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(allowed or 1, int(get_num_cpus(override_docker_cpu_warning=True))))


@contextlib.contextmanager
def local_ray(
    *,
    num_cpus: int | None = None,
    object_store_memory: int = DEFAULT_OBJECT_STORE,
    forward_logs: bool = False,
) -> Iterator[None]:
    """Starts a cluster of one node and connects to it. No process or file of it outlives the block.

    Enter it on the main thread: the kernel kills Ray when the thread that started it ends.
    """
    prepare_environment()
    import ray

    with RaySession() as session:
        with session.starting(forward_logs):
            ray.init(
                address="local",
                num_cpus=num_cpus,
                object_store_memory=object_store_memory,
                include_dashboard=False,
                log_to_driver=forward_logs,
                logging_level=logging.ERROR,
                _temp_dir=session.folder,
            )
        yield


def private_ray_lives() -> bool:
    """Whether the cluster that `local_ray` started still has its processes."""
    from ray._private import worker

    return bool(worker._global_node and not worker._global_node.dead_processes())


def kill_trees(roots: list[psutil.Process]) -> None:
    """Kills the processes and all that descend from them, and waits until they are gone."""
    doomed: list[psutil.Process] = []
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            root.suspend()  # So that it starts nothing more.
            doomed += [root, *root.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for _ in range(100):
        _, alive = psutil.wait_procs(doomed, timeout=0.1)
        doomed = list(filter(is_alive, alive))
        if not doomed:
            return


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class RaySession:
    """The processes and the temporary folder of one cluster."""

    def __init__(self) -> None:
        self._processes: list[psutil.Process] = []
        self._files = contextlib.ExitStack()

    def __enter__(self) -> "RaySession":
        # Ray's Unix sockets live here, and their paths are limited to 107 bytes.
        base = tempfile.gettempdir()
        private = self._files.enter_context(session_folder(base if len(base) < 16 else "/tmp"))
        self.folder = os.path.join(private, "ray")  # Ray opens its own folder to everyone.
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def starting(self, forward_logs: bool) -> Iterator[None]:
        """Wraps the start of a node, leaving out the services that a private cluster can't use."""
        from ray._private import utils
        from ray._private.node import Node

        # The API server is what probes for a cloud provider, even with the dashboard off.
        unwanted: dict[str, Any] = {"start_api_server": _do_nothing, "start_monitor": _do_nothing}
        if not forward_logs:
            unwanted["start_log_monitor"] = _do_nothing
        earlier = set(psutil.Process().children())
        try:
            with (
                mock.patch.multiple(Node, **unwanted),
                # Makes the node's agent minimal: no metrics, and no ports.
                mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
                # Other programs' `ray.init()` must not find this cluster.
                mock.patch.object(utils, "write_ray_address", _do_nothing),
            ):
                yield
        finally:
            self._processes += set(psutil.Process().children()) - earlier

    def close(self) -> None:
        import ray

        # Workers lose their parent when Ray stops, so they are listed first.
        processes = list(self._processes)
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                processes += process.children(recursive=True)
        try:
            ray.shutdown()
        finally:
            kill_trees(processes)
            self._files.close()


def _do_nothing(*_: object, **__: object) -> None:
    pass


@contextlib.contextmanager
def session_folder(base: str) -> Iterator[str]:
    """One whose server was killed goes at the next start."""
    _remove_abandoned(Path(base))
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=base)
    with open(os.path.join(folder, "new.lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, os.path.join(folder, _LOCK))  # So nobody finds it unlocked.
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(base: Path) -> None:
    for folder in base.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or no cluster's.
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / _LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
