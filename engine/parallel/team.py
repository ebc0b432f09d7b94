"""The first rank's hold on the others. If one is lost, it stops them all."""

import os
import socket
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from affix.engine.parallel import messages
from affix.engine.parallel.launcher import Launcher

# Counted in beats rather than by the clock, so that a pause of the whole machine is no silence.
MOST_MISSED_BEATS = 30
# A socket's path is limited to about a hundred bytes.
_LONGEST_BASE = 64


class RankLostError(RuntimeError):
    pass


class Team:
    def __init__(self, size: int, launcher: Launcher) -> None:
        self.others = range(1, size)
        self.lost: RankLostError | None = None
        self.on_loss: list[Callable[[], None]] = []
        self._launcher = launcher
        self._lines: dict[tuple[int, messages.Line], Connection] = {}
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
            listener.listen(wanted := len(self.others) * len(messages.LINES))
            listener.settimeout(messages.PULSE_SECONDS)
            for rank in self.others:
                self._launcher.start(address, rank, device)
            while len(self._lines) < wanted:
                self._launcher.check()
                with suppress(TimeoutError, EOFError):
                    connection = Connection(listener.accept()[0].detach())
                    self._lines[connection.recv()] = connection
        threading.Thread(target=self._watch, name="affix-ranks", daemon=True).start()

    def send(self, line: messages.Line, by_rank: Mapping[int, object]) -> None:
        for rank, message in by_rank.items():
            try:
                self._lines[rank, line].send(message)
            except OSError:
                raise self.lose(f"rank {rank} is gone") from None

    def tell_all(self, message: object) -> None:
        self.send("steps", dict.fromkeys(self.others, message))

    def receive(self, line: messages.Line, rank: int) -> Any:
        try:
            answer = self._lines[rank, line].recv()
        except (EOFError, OSError):
            raise self.lose(f"rank {rank} is gone") from None
        if isinstance(answer, messages.Failure):
            self.lose(f"rank {rank} failed")
            raise RankLostError(f"rank {rank} failed: {answer.reason}")
        return answer

    def hear_all(self) -> list[Any]:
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
        while not self._over.wait(messages.PULSE_SECONDS):
            for rank in self.others:
                missed[rank] += 1
                try:
                    while (pulse := self._lines[rank, "pulse"]).poll():
                        pulse.recv_bytes()
                        missed[rank] = 0
                except (EOFError, OSError):
                    self.lose(f"rank {rank} is gone")
                if missed[rank] > MOST_MISSED_BEATS:
                    self.lose(f"rank {rank} has stopped answering")
