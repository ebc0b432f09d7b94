"""Finds what would stop a server before its replicas start, and says it in one line."""

import os
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from affix.actors.registry import open_registry
from affix.cluster.launch.ray_local import usable_cpus
from affix.cluster.launch.settings import Settings
from affix.engine.models.sharding import check_divides
from affix.engine.text.template import read_chat_template
from affix.policies import make_policy
from affix.policies.routing import make_router
from affix.utils.sizes import format_size


def check_settings(settings: Settings) -> None:
    """The checks that hold on any machine."""
    if settings.eviction:
        make_policy(settings.eviction, 1)
    if settings.routing:
        make_router(settings.routing)


def check_surroundings(settings: Settings) -> None:
    """The files and services that this machine must reach."""
    if settings.keys_file:
        from affix.cluster.api.auth import read_keys

        read_keys(settings.keys_file)
    read_chat_template(settings.chat_template)
    if settings.record_trace:
        settings.record_trace.parent.mkdir(parents=True, exist_ok=True)
        settings.record_trace.open("a").close()
    if settings.ray_address:
        _check_ray_answers(settings.ray_address)
    else:
        settings.state_folder.mkdir(parents=True, exist_ok=True)
        if not os.access(settings.state_folder, os.W_OK):
            raise PermissionError(f"can't write to the state folder {settings.state_folder}")
    if settings.redis_url or not settings.ray_address:
        open_registry(settings.state_folder, settings.registry_url, settings.name).close()


def prepare_model(settings: Settings, progress: Callable[[str], None]) -> Settings:
    """Fetches the model if it fits here, and settles what was left to this machine to decide."""
    from affix.engine.models.checkpoint import fetch_weights, inspect_model
    from affix.engine.models.peft_adapters import inspect_adapter

    spec = inspect_model(settings.model, settings.revision, settings.quantization)
    check_divides(spec, settings.tensor_parallel_size)
    # Every replica, however late it starts, then serves the same commit.
    settings = settings.model_copy(update={"revision": spec.commit})
    adapters = {name: inspect_adapter(own) for name, own in (settings.lora_modules or {}).items()}
    pinned = {name: "@".join(filter(None, (a.source, a.commit))) for name, a in adapters.items()}
    settings = settings.model_copy(update={"lora_modules": pinned or None})
    if settings.ray_address:
        return settings

    import torch

    from affix.engine.models import hardware
    from affix.engine.models.calibration import read_calibration

    device = hardware.resolve_device(settings.device)
    dtype = hardware.resolve_dtype(settings.dtype, device, spec)
    hardware.resolve_kv_dtype(settings.kv_dtype, dtype, spec)
    if device.type == "cuda" and settings.most_ranks > torch.cuda.device_count():
        users = "replicas" if settings.tensor_parallel_size == 1 else "ranks"
        raise ValueError(
            f"{settings.most_ranks} {users} need a GPU each, "
            f"and this machine has {torch.cuda.device_count()}"
        )
    if device.type == "cpu":
        # On a GPU the replica checks, as asking here would hold memory there for good.
        hardware.check_fits(spec, dtype, device, settings.most_replicas)
    _check_caches_fit(settings, device.type, hardware.free_memory(torch.device("cpu")))
    if spec.commit:
        progress("Fetching the weights")
    fetch_weights(spec)
    if settings.calibration:
        read_calibration(settings.calibration, spec)
    # torch counts physical cores but not a container's quota, and Ray the reverse.
    cores = min(torch.get_num_threads(), usable_cpus())
    threads = settings.threads or max(1, cores // settings.most_ranks)
    return settings.model_copy(update={"device": device.type, "dtype": dtype, "threads": threads})


def _check_ray_answers(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    place = urlsplit(f"//{address}")
    if "://" in address or not place.port:
        raise ValueError(f"--ray-address takes the head's HOST:PORT, or auto, not {address!r}")
    try:
        socket.create_connection((place.hostname, place.port), timeout=5).close()
    except OSError as error:
        raise ConnectionError(f"can't join the Ray cluster at {address}: {error}") from None


def _check_caches_fit(settings: Settings, device: str, free: int) -> None:
    on_devices = (settings.device_cache or 0) * settings.most_ranks if device == "cpu" else 0
    if on_devices + settings.host_cache > free:
        flags = "--device-cache and --host-cache ask" if on_devices else "--host-cache asks"
        raise ValueError(
            f"too little memory: {flags} for {format_size(on_devices + settings.host_cache)} "
            f"in all, and {format_size(free)} is free"
        )
