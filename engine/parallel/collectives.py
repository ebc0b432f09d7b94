"""The ranks' sums and joins: NCCL between GPUs, and gloo between CPUs."""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.nn.functional import pad

from affix.engine.models.ranks import Ranks
from affix.engine.models.sharding import Shard

# A replica's ranks share a machine.
_HOST = "127.0.0.1"
# A last resort: the worker group notices a lost rank, and the watchdog a stuck step, sooner.
_TIMEOUT = timedelta(minutes=30)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=1)


def open_rendezvous() -> c10d.TCPStore:
    """Left to itself, a store listens on every interface."""
    listener = socket.create_server((_HOST, 0))
    port = listener.getsockname()[1]
    return c10d.TCPStore(
        _HOST, port, is_master=True, timeout=_RENDEZVOUS_TIMEOUT, master_listen_fd=listener.detach()
    )


class DistributedRanks(Ranks):
    """A group of its own, not torch's default one, so that a process may hold several engines."""

    def __init__(self, port: int, shard: Shard, device: torch.device) -> None:
        self.shard = shard
        self._on_gpu = device.type == "cuda"
        store = c10d.TCPStore(_HOST, port, timeout=_RENDEZVOUS_TIMEOUT)
        self._group: Any
        if self._on_gpu:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(device)
            nccl = c10d.ProcessGroupNCCL
            self._group = nccl(store, shard.rank, shard.size, nccl.Options())
        else:
            gloo: Any = c10d.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = (
                [_patient_device()],
                _RENDEZVOUS_TIMEOUT,
            )
            self._group = gloo(store, shard.rank, shard.size, options)
        self._summing, self._joining = (
            c10d.AllreduceOptions(),
            c10d.AllgatherOptions(),
        )
        self._summing.timeout = self._joining.timeout = _TIMEOUT
        # NCCL takes its memory at the first call, which must be before the pool is sized.
        self.sum(torch.zeros(1, device=device))

    def sum(self, x: Tensor) -> Tensor:
        sent = self._as_sent(x)
        self._group.allreduce([sent], self._summing).wait()
        return x if sent is x else x.copy_(sent)

    def join(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        sent = pad(self._as_sent(x), (0, max(widths) - x.shape[1])).contiguous()
        parts = [torch.empty_like(sent) for _ in widths]
        self._group.allgather([parts], [sent], self._joining).wait()
        trimmed = [part[:, :width] for part, width in zip(parts, widths, strict=True)]
        return torch.cat(trimmed, 1).to(x.dtype)

    def abort(self) -> None:
        """Ends a wait for a rank that is gone. gloo's ends by itself, with the connection."""
        if self._on_gpu:
            self._group.abort()

    def _as_sent(self, x: Tensor) -> Tensor:
        """A CPU rank's activations may be float32 where another's are not."""
        return x if self._on_gpu else x.float()


def _patient_device() -> Any:
    """gloo's polling thread spins if it preempts the holder of a lock, for a whole time slice.

    With every core at work, that makes a small sum take over a millisecond. A batch thread never
    preempts another, and a new thread has its maker's policy.
    """

    def create() -> Any:
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return c10d.ProcessGroupGloo.create_device(hostname=_HOST)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()
