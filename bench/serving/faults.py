"""What the soak does to a server that it has started. Each fault returns a line for the report."""

import asyncio
import contextlib
import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from affix.bench.common.server_process import ServerProcess

# Longer than the ingress waits for a silent replica, and than a replica waits for its store.
_REPLICA_FREEZE_SECONDS = 20
_STORE_FREEZE_SECONDS = 10


@dataclass(frozen=True)
class Faults:
    server: ServerProcess
    http: httpx.AsyncClient
    state: Path

    async def kill_replica(self) -> str:
        id, pid = await self._busy_replica()
        os.kill(pid, signal.SIGKILL)
        return f"killed replica {id}"

    async def freeze_replica(self) -> str:
        id, pid = await self._busy_replica()
        await _freeze(pid, _REPLICA_FREEZE_SECONDS)
        return f"froze replica {id} for {_REPLICA_FREEZE_SECONDS} s"

    async def freeze_store(self) -> str:
        for process in self.server.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "NodeStore" in "".join(process.cmdline()[:1]):
                    await _freeze(process.pid, _STORE_FREEZE_SECONDS)
                    return f"froze the store for {_STORE_FREEZE_SECONDS} s"
        raise ChildProcessError("the server has no store")

    async def damage_files(self) -> str:
        draw, files = random.Random(0), self._files()
        for number, path in enumerate(files):
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(draw.randrange(path.stat().st_size))
                file.truncate() if number % 2 else file.write(b"damage")
        return f"altered or cut {len(files)} KV files"

    async def stall_files(self) -> str:
        """Opening a pipe that has no writer never returns."""
        for path in (files := self._files()):
            os.mkfifo(pipe := self.state / "pipe")
            pipe.replace(path)
        return f"stalled {len(files)} KV files"

    def _files(self) -> list[Path]:
        return [path for path in self.state.rglob("*.arrow") if path.is_file()]

    async def _busy_replica(self) -> tuple[str, int]:
        while True:
            for replica in (await self.http.get("/v1/cluster")).json()["replicas"]:
                if replica["running"]:
                    return replica["id"], replica["pid"]
            await asyncio.sleep(0.01)


async def _freeze(pid: int, seconds: float) -> None:
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
