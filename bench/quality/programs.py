"""Runs generated code against its tests. The limits contain accidents, not attacks."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

# Not 0, which a program that merely exits early would give too.
_PASSED = 73
_RUNNER = f"""
import os, resource, sys
program, leave = sys.stdin.buffer.read(), os._exit
limits = dict(CPU=int(sys.argv[1]), AS=1 << 30, FSIZE=1 << 20, NOFILE=64, NPROC=0, CORE=0)
for name, limit in limits.items():
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    except ValueError:  # already lower, or not enforced on this system
        pass
exec(program, {{"__name__": "solution"}})
leave({_PASSED})
"""


def passes(answer: str, tests: str, seconds: int = 10) -> bool:
    """Runs the answer's first code block, or all of it if it has none, and then the tests."""
    block = re.search(r"```[ \t\w]*\n(.*?)(?:```|\Z)", answer, re.DOTALL)
    program = f"{block[1] if block else answer.strip()}\n\n{tests}\n"
    with (
        tempfile.TemporaryDirectory(prefix="affix-eval-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _RUNNER, str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={},
            start_new_session=True,
        ) as process,
    ):
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(program.encode(errors="replace"), timeout=seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.wait() == _PASSED
