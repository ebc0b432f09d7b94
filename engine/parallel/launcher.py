"""What starts the other ranks' processes, on the machine of the first."""

import subprocess
import sys
from typing import Protocol

import torch

from affix.engine.errors import ModelError
from affix.engine.models.hardware import resolve_device


class Launcher(Protocol):
    def start(self, address: str, rank: int, first: torch.device) -> None:
        """Has a process call `follower.follow`, with a device like the `first` rank's."""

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
            "affix.engine.parallel.follower",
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
