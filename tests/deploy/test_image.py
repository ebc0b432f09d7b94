"""The image that `make test-image` has built, run as `docker run` would run it."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from support.containers import Container, built_image, confined
from support.http_calls import GREEDY, generated, ok, sources, span, text
from support.network import Network, need_namespaces
from support.tiny_models import tiny_model
from support.waiting import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("TEST_IMAGE"), reason="`make test-image` runs these"),
]


@pytest.fixture
def host():
    need_namespaces()
    with Network() as network:
        yield network.add_host()


@pytest.fixture
def command(host, tmp_path):
    """Its own command and user. Volumes start as its own folders do, and the rest is read-only."""
    image = built_image(Path(os.environ["TEST_IMAGE"]))
    mounts = {"/tmp": None, "/dev/shm": None, "/etc/hosts": tmp_path / "hosts"}
    mounts["/etc/hosts"].write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
    for folder in ("models", "state", "home/affix"):
        mounts[f"/{folder}"] = tmp_path / Path(folder).name
        subprocess.run(["cp", "--archive", image.root / folder, tmp_path], check=True)
    shutil.copytree(tiny_model("llama"), tmp_path / "models/tiny")
    subprocess.run(["chmod", "--recursive", "a+rX", tmp_path / "models/tiny"], check=True)

    def command(**variables):
        environment = {"AFFIX_MODEL": "/models/tiny", **variables}
        return confined(host, image, image.user, environment, mounts, image.command)

    return command


def test_it_refuses_to_start_without_a_key(command):
    result = subprocess.run(command(), capture_output=True, text=True, timeout=200)
    assert result.returncode and "--api-key" in result.stderr


def test_it_serves_and_finds_its_state_again(host, command, tmp_path):
    def answer(http):
        def ready():
            assert container.starts <= 1, container.log.read_text()
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        container = Container(command(AFFIX_API_KEY="key"), tmp_path / "log")
        try:
            wait_for(ready, 200)
            [replica] = ok(http.get("/v1/cluster"))["replicas"]
            assert "native" in replica["kernels"]
            assert http.get("/console/main.js").is_success
            prompt = [span("The ferry leaves at 07:40. " * 40), text("When?")]
            return ok(http.post("/v1/completions", json={"prompt": prompt, **GREEDY}))
        finally:
            container.stop()

    address, key = f"http://{host.address}:8000", {"Authorization": "Bearer key"}
    with httpx.Client(base_url=address, headers=key, timeout=60, trust_env=False) as http:
        first, second = host.call(answer, http), host.call(answer, http)
    assert generated(second) == generated(first)
    assert sources(second) == ["disk"]
    assert "WARNING" not in (tmp_path / "log").read_text()
    assert not host.attempts_to_leave()
