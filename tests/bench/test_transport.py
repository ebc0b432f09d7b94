"""`affix bench transport` gets whole answers over every carrier, and reports each."""

import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_every_carrier_is_timed():
    # In a process of its own, since Serve reads its settings on import.
    options = ["--streams", "1", "4", "--tokens", "8", "--rounds", "1"]
    command = [sys.executable, "-m", "affix.bench", "transport", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for name in "Affix", "grpc.aio", "Serve handle":
        assert re.search(rf"^{name} +[\d.]+ ms( +-?\d+ µs \S+){{2}}$", result.stdout, re.MULTILINE)
    assert result.stdout.count("saved over") == 2
