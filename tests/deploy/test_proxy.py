"""The middlewares that the image gives Serve's proxies."""

import asyncio
import re
import socket

import httpx
import pytest
from starlette.responses import PlainTextResponse

from affix.bench.common.ray_nodes import LocalNodes
from affix.cluster.launch.proxy import ClosingWhileDraining
from support.kubernetes import free_ports
from support.programs import ROOT
from support.serve_config import fresh_serve_client
from support.waiting import wait_for


def test_connections_are_closed_once_the_pod_is_stopping(tmp_path):
    app = ClosingWhileDraining(PlainTextResponse("ok"), tmp_path / "draining")

    async def header():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return (await http.get("http://pod/")).headers.get("connection")

    assert asyncio.run(header()) is None
    (tmp_path / "draining").touch()
    assert asyncio.run(header()) == "close"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_caller_that_reads_nothing_is_dropped_and_others_are_served(monkeypatch, tmp_path):
    from ray import serve
    from starlette.responses import Response, StreamingResponse

    [variable] = re.findall(r"(\w+CALLBACK\w+)=(\S+)", (ROOT / "Dockerfile").read_text())
    monkeypatch.setenv(*variable)
    whole, ended = bytes(range(256)) * 5000, tmp_path / "ended"

    @serve.deployment(ray_actor_options={"num_cpus": 0})
    async def talker(request):
        async def without_end():
            try:
                while True:
                    yield whole
                    await asyncio.sleep(0.01)
            finally:
                ended.touch()

        return StreamingResponse(without_end()) if request.query_params else Response(whole)

    [port] = free_ports(1)
    with LocalNodes(), fresh_serve_client():
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(talker.bind())
        with socket.create_connection(("127.0.0.1", port), timeout=60) as slow:
            slow.sendall(b"GET /?endless=1 HTTP/1.1\r\nHost: pod\r\n\r\n")
            assert httpx.get(f"http://127.0.0.1:{port}/", timeout=60).content == whole
            wait_for(ended.exists, 120)
            # Only what the sockets held is left.
            assert sum(map(len, iter(lambda: slow.recv(2**20), b""))) < 32 * 2**20
        assert httpx.get(f"http://127.0.0.1:{port}/", timeout=60).content == whole
