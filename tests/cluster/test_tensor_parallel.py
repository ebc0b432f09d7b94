"""`affix serve --tensor-parallel-size 2`: ranks as Ray actors."""

import signal

import psutil
import pytest

from affix.engine import Part, Request, Reuse, Sampling
from support.engines import empty_engine
from support.http_calls import generated, sources
from support.server import Server, titled, with_spans
from support.tiny_models import tiny_model
from support.waiting import wait_for

pytestmark = pytest.mark.slow

DOCUMENT = "Bicycles board first and leave last. " * 20
FIELDS = {"anchor_ratio": 0.1, "ignore_eos": True, "return_token_ids": True}


def expected(tokens):
    engine = empty_engine("granitemoe")
    layout = engine.prompts.completion([Part(DOCUMENT, span=True), Part("Why?")])
    sampling = Sampling(max_tokens=tokens, ignore_eos=True)
    return engine.generate(Request(layout, sampling, Reuse(anchor_ratio=0.1))).tokens


@pytest.mark.timeout(600)
def test_a_dead_or_hung_rank_ends_its_replica_and_requests_move():
    options = {"tensor_parallel_size": 2, "replica_wait": 200, "speculative_tokens": 0}
    with Server(tiny_model("granitemoe"), **options) as server:
        server.http.timeout = 250
        assert server.cluster()["model"]["tensor_parallel_size"] == 2
        assert generated(server.complete(with_spans(DOCUMENT), **FIELDS)) == expected(8)
        sockets = [each for process in server.processes() for each in process.net_connections()]
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}

        for fault in (signal.SIGKILL, signal.SIGSTOP):
            [(old, replica)], [rank] = server.replicas().items(), titled("Rank", server.processes())
            with server.stream(with_spans(DOCUMENT), max_tokens=300, **FIELDS) as chunks:
                tokens = generated(next(chunks))
                rank.send_signal(fault)
                tokens += [token for chunk in chunks for token in generated(chunk)]
            assert tokens == expected(300)
            server.wait_for_replicas(1, without=[old])
            gone = {rank.pid, replica["pid"]}
            wait_for(lambda gone=gone: not gone & {each.pid for each in server.processes()})
        # The node's store is no part of the placement group.
        assert any(tier["entries"] for tier in server.cluster()["tiers"])
        assert sources(server.complete(with_spans(DOCUMENT), **FIELDS)) != ["computed"]

        [(old, replica)], [rank] = server.replicas().items(), titled("Rank", server.processes())
        psutil.Process(replica["pid"]).kill()
        wait_for(lambda: rank not in server.processes())
        server.wait_for_replicas(1, without=[old])
        assert server.stop(signal.SIGTERM) == 0
        assert not server.processes()
