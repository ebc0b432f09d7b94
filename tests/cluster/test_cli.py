import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from affix.cluster.cli import main
from support.tiny_models import FIXTURES


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    """Runs `affix serve`, and returns what it says apart from progress. Nothing is deployed."""
    monkeypatch.setattr("affix.cluster.launch.server._private_ray", contextlib.nullcontext)
    monkeypatch.setattr(
        "affix.cluster.launch.ray_deployment.DecoderDeployment", lambda _: pytest.fail("deployed")
    )
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}

    def run(*arguments, model=FIXTURES / "llada-tiny"):
        assert main(["serve", str(model), "--port=0", f"--state-dir={tmp_path}", *arguments]) == 1
        (line,) = [line for line in capsys.readouterr().err.splitlines() if line[0] != "["]
        return line

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def port():
    """Ours, and not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_taken_port(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is taken" in refusal(f"--port={taken.getsockname()[1]}")


def test_a_missing_model(refusal, tmp_path):
    assert str(tmp_path / "absent") in refusal(model=tmp_path / "absent")


def test_unreachable_redis(refusal, port):
    line = refusal(f"--redis-url=redis://:hush@127.0.0.1:{port}")
    assert "Redis" in line and "hush" not in line


def test_an_unreachable_ray_cluster(refusal, port):
    assert "can't join the Ray cluster" in refusal(f"--ray-address=127.0.0.1:{port}")


def test_too_little_memory(refusal):
    assert "too little memory" in refusal("--device=cpu", "--device-cache=900000GiB")


@pytest.mark.parametrize("flag", ["--eviction", "--routing"])
def test_an_unknown_policy(refusal, flag):
    assert "nonsense" in refusal(f"{flag}=nonsense")


def test_a_missing_keys_file(refusal, tmp_path):
    assert "keys.yaml" in refusal(f"--keys-file={tmp_path}/keys.yaml")


def test_a_public_host_without_a_key(refusal, monkeypatch):
    monkeypatch.setattr(
        "affix.cluster.launch.server.HttpServer", lambda *_: pytest.fail("it listened")
    )
    assert "--allow-no-key" in refusal("--host=0.0.0.0")


@pytest.mark.parametrize("command", ["serve", "simulate", "schema", "status"])
def test_a_command_loads_neither_ray_nor_torch_to_read_its_arguments(command):
    run = [sys.executable, "-X", "importtime", "-m", "affix.cluster", command, "--help"]
    result = subprocess.run(run, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"ray", "torch"}
    assert ("pydantic" in imported) == (command == "serve")
    assert f"usage: affix {command}" in result.stdout
