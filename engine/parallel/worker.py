"""A rank after the first. It runs the plans that it is sent, and lives no longer than the first."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from affix.engine.errors import ModelError
from affix.engine.execution.executor import Executor
from affix.engine.execution.plan import StepPlan
from affix.engine.models.hardware import resolve_device
from affix.engine.models.sharding import Shard
from affix.engine.parallel.collectives import DistributedRanks
from affix.engine.parallel.worker_group import HEARTBEAT_SECONDS, LINES, Failure, Line, ReadPages
from affix.kvstore.transfer.copier import Copier

logger = logging.getLogger(__name__)


def run_worker(address: str, rank: int, device: str, linger: float = 0) -> NoReturn:
    """It ends the process, since nothing else would stop a wait for a rank that is gone.

    Once the first rank hangs up, its launcher has `linger` seconds to do so instead.
    """
    steps, copies, heartbeat = (_connect(address, rank, line) for line in LINES)
    _in_background(lambda: _beat(heartbeat), linger)
    try:
        executor = _load(steps, rank, resolve_device(device))
        _in_background(lambda: _serve_copies(copies, executor.copier()), linger)
        while True:
            if not isinstance(asked := steps.recv(), StepPlan):
                executor.set_adapter(*asked)
                steps.send(None)
                continue
            readings = executor.execute(asked).readings
            executor.synchronize()  # Once the first rank hears back, it may copy the step's KV.
            steps.send(readings)
    except (EOFError, ConnectionError):
        time.sleep(linger)
        os._exit(0)
    except Exception as error:
        if not isinstance(error, ModelError):
            logger.exception("rank %d failed", rank)
        with suppress(OSError):
            steps.send(Failure(str(error) or repr(error)))
        os._exit(1)


def _connect(address: str, rank: int, line: Line) -> Connection:
    with socket.socket(socket.AF_UNIX) as connecting:
        connecting.connect(address)
        connection = Connection(connecting.detach())
    connection.send((rank, line))
    return connection


def _load(steps: Connection, rank: int, device: torch.device) -> Executor:
    setup, size, threads, port = steps.recv()
    torch.set_num_threads(threads)
    model, pages = setup.load(device, DistributedRanks(port, Shard(rank, size), device))
    steps.send(pages)
    return Executor(model, setup.kv_dtype, steps.recv(), setup.page_size)


def _beat(heartbeat: Connection) -> None:
    """The first rank sends nothing here, so it is readable only once that one is gone."""
    while not heartbeat.poll(HEARTBEAT_SECONDS):
        heartbeat.send_bytes(b".")


def _serve_copies(copies: Connection, copier: Copier) -> None:
    while True:
        asked = copies.recv()
        is_read = isinstance(asked, ReadPages)
        copies.send(copier.read(*asked)() if is_read else copier.write(asked.loads)())


def _in_background(work: Callable[[], None], linger: float) -> None:
    def until_it_ends() -> None:
        try:
            with suppress(EOFError, ConnectionError):
                work()
            time.sleep(linger)
        except Exception:
            logger.exception("a rank failed")
        os._exit(0)

    threading.Thread(target=until_it_ends, name="affix-rank", daemon=True).start()


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2]), sys.argv[3])
