"""The first rank's hold on the others, over Unix sockets. If one is lost, it stops them all."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple, Protocol

import torch

from affix.engine.errors import ModelError
from affix.engine.execution.executor import Setup
from affix.engine.models.hardware import resolve_device
from affix.kvstore.transfer.copier import Loads

Line = Literal["steps", "copies", "heartbeat"]
"""Each rank has one connection for each. It opens with its rank and its line."""
LINES: tuple[Line, ...] = ("steps", "copies", "heartbeat")
HEARTBEAT_SECONDS = 0.5


class WorkerInit(NamedTuple):
    """A rank answers with the pages that it has room for. The pool's size follows, then plans."""

    setup: Setup
    size: int
    threads: int
    rendezvous_port: int


class ReadPages(NamedTuple):
    pages: Sequence[int]
    tokens: int


class WritePages(NamedTuple):
    loads: Loads


class Failure(NamedTuple):
    """A rank's last words."""

    reason: str


class Launcher(Protocol):
    def start(self, address: str, rank: int, first: torch.device) -> None:
        """Has a process call `worker.run_worker`, with a device like the `first` rank's."""

    def check(self) -> None:
        """Raises `ModelError` if one has ended."""

    def stop(self) -> None:
        """Kills them all."""


class ChildProcesses:
    def __init__(self) -> None:
        self._children: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, address: str, rank: int, first: torch.device) -> None:
        device = resolve_device(f"cuda:{first.index + rank}" if first.type == "cuda" else "cpu")
        command = [
            sys.executable,
            "-m",
            "affix.engine.parallel.worker",
            address,
            str(rank),
            str(device),
        ]
        # In a session of their own, so that Ctrl-C reaches only the process that stops them.
        self._children[rank] = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True
        )

    def check(self) -> None:
        for rank, child in self._children.items():
            if child.poll() is not None:
                raise ModelError(f"rank {rank} ended with status {child.returncode}")

    def stop(self) -> None:
        for child in self._children.values():
            child.kill()
            child.wait()


# Counted in beats rather than by the clock, so that a pause of the whole machine is no silence.
MOST_MISSED_BEATS = 30
# A socket's path is limited to about a hundred bytes.
_LONGEST_BASE = 64


class RankLostError(RuntimeError):
    pass


class WorkerGroup:
    def __init__(self, size: int, launcher: Launcher) -> None:
        self.others = range(1, size)
        self.lost: RankLostError | None = None
        self.on_loss: list[Callable[[], None]] = []
        self._launcher = launcher
        self._lines: dict[tuple[int, Line], Connection] = {}
        self._ending = threading.Lock()
        self._over = threading.Event()

    def start(self, device: torch.device) -> None:
        """Pickles run code, so the socket lies in a folder that only this user can enter."""
        base = tempfile.gettempdir()
        with (
            tempfile.TemporaryDirectory(
                prefix="affix-", dir=base if len(base) < _LONGEST_BASE else "/tmp"
            ) as folder,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            listener.bind(address := os.path.join(folder, "ranks"))
            listener.listen(wanted := len(self.others) * len(LINES))
            listener.settimeout(HEARTBEAT_SECONDS)
            for rank in self.others:
                self._launcher.start(address, rank, device)
            while len(self._lines) < wanted:
                self._launcher.check()
                with suppress(TimeoutError, EOFError):
                    connection = Connection(listener.accept()[0].detach())
                    self._lines[connection.recv()] = connection
        threading.Thread(target=self._watch, name="affix-ranks", daemon=True).start()

    def send(self, line: Line, by_rank: Mapping[int, object]) -> None:
        for rank, message in by_rank.items():
            try:
                self._lines[rank, line].send(message)
            except OSError:
                raise self.lose(f"rank {rank} is gone") from None

    def broadcast(self, message: object) -> None:
        self.send("steps", dict.fromkeys(self.others, message))

    def receive(self, line: Line, rank: int) -> Any:
        try:
            answer = self._lines[rank, line].recv()
        except (EOFError, OSError):
            raise self.lose(f"rank {rank} is gone") from None
        if isinstance(answer, Failure):
            self.lose(f"rank {rank} failed")
            raise RankLostError(f"rank {rank} failed: {answer.reason}")
        return answer

    def gather(self) -> list[Any]:
        return [self.receive("steps", rank) for rank in self.others]

    def lose(self, reason: str) -> RankLostError:
        """Returns the first reason that was given."""
        with self._ending:
            if self.lost is None:
                self.lost = RankLostError(reason)
                self._over.set()
                self._launcher.stop()
                self._hang_up()
                for listener in self.on_loss:
                    listener()
            return self.lost

    def _hang_up(self) -> None:
        """Wakes the threads that wait on a line, which closing it wouldn't."""
        for connection in self._lines.values():
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as twin:
                twin.shutdown(socket.SHUT_RDWR)

    def _watch(self) -> None:
        missed = dict.fromkeys(self.others, 0)
        while not self._over.wait(HEARTBEAT_SECONDS):
            for rank in self.others:
                missed[rank] += 1
                try:
                    while (heartbeat := self._lines[rank, "heartbeat"]).poll():
                        heartbeat.recv_bytes()
                        missed[rank] = 0
                except (EOFError, OSError):
                    self.lose(f"rank {rank} is gone")
                if missed[rank] > MOST_MISSED_BEATS:
                    self.lose(f"rank {rank} has stopped answering")
