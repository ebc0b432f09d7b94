"""`affix serve` as a child process, for benchmarks and tests."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from affix.cluster.launch.ray_local import is_alive, kill_trees

_START_SECONDS = 900
_STOP_SECONDS = 90
_PR_SET_PDEATHSIG = 1


class ServerProcess:
    """Options are `affix serve`'s. It takes a free port, and a temporary state folder by default.

    `with ServerProcess(model, replicas=2) as server:` waits until `server.url` answers.
    """

    def __init__(
        self, model: str | Path, *, environ: Mapping[str, str] | None = None, **options: object
    ) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="affix-server-")
        self._log = Path(self._folder.name, "log")
        self._seen: set[psutil.Process] = set()
        command = [sys.executable, "-m", "affix.cluster", "serve", str(model)]
        defaults = {"port": 0, "state_dir": Path(self._folder.name, "state")}
        for name, value in (defaults | options).items():
            flag = "--" + name.replace("_", "-")
            if value is not None and value is not False:
                command.append(flag if value is True else f"{flag}={value}")
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith("AFFIX_")
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**inherited, **(environ or {})},
                start_new_session=True,
                preexec_fn=_stop_with_parent(),
            )
        self._root = psutil.Process(self.process.pid)

    def __enter__(self) -> "ServerProcess":
        try:
            self.url = self.wait_for_log(r'Serving .* at (http://[^\s"]+)')[1]
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            self.close()

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + _START_SECONDS
        while not (found := re.search(pattern, self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"the server didn't start:\n{self.log[-4000:]}")
            time.sleep(0.05)
        return found

    def processes(self) -> list[psutil.Process]:
        """The server and its descendants that still run, even if they have lost their parent."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update([self._root, *self._root.children(recursive=True)])
        self._seen = set(filter(is_alive, self._seen))
        return list(self._seen)

    def stop(self, signal_number: int = signal.SIGTERM) -> int:
        """Returns the exit status."""
        self.processes()
        self.process.send_signal(signal_number)
        return self.process.wait(_STOP_SECONDS)

    def close(self) -> None:
        """Kills whatever is left."""
        kill_trees(self.processes())
        self.process.wait()
        self._folder.cleanup()


def _stop_with_parent() -> Callable[[], object] | None:
    """So that a killed benchmark leaves no server. Linux ties this to the calling thread."""
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
