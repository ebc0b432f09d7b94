"""`affix serve` on a model with recurrent layers, whose states go through Ray's tiers."""

import psutil
import pytest

from affix.engine import Part, Request, Sampling
from support.engines import empty_engine
from support.http_calls import cached, chat, generated, sources, user
from support.server import Server, with_spans
from support.tiny_models import tiny_model
from support.waiting import wait_for

pytestmark = pytest.mark.slow

FAMILY = "qwen3_5_text"
DOCUMENTS = "Bicycles board first and leave last. " * 20, "The ferry leaves at noon. " * 20
FIELDS = {"ignore_eos": True, "return_token_ids": True}


def test_turns_and_spans_are_reused_and_failover_changes_no_token():
    engine = empty_engine(FAMILY)
    parts = [*(Part(each, span=True) for each in DOCUMENTS), Part("Why?")]
    sampling = Sampling(max_tokens=600, ignore_eos=True, temperature=1, seed=7)
    expected = engine.generate(Request(engine.prompts.completion(parts), sampling)).tokens

    with Server(tiny_model(FAMILY), replicas=2, speculative_tokens=0) as server:
        history = user("Tell me of the island. " * 20)
        first = chat(server, "", messages=history)["usage"]["prompt_tokens"]
        history += [{"role": "assistant", "content": "It is small."}, *user("And?")]
        server.wait_until_idle()
        assert cached(chat(server, "", messages=history)) >= first - 64

        prompt = with_spans(*DOCUMENTS)
        cold = server.complete(prompt, **FIELDS)
        assert sources(cold) == ["computed"] * 2
        wait_for(lambda: all(tier["entries"] >= 2 for tier in server.cluster()["tiers"]))
        server.wait_until_idle()
        victim = server.replicas()[cold["affix"]["replica"]]
        with server.stream(prompt, max_tokens=600, temperature=1, seed=7, **FIELDS) as stream:
            chunks = [next(stream)]
            psutil.Process(victim["pid"]).kill()
            chunks += stream
        assert chunks[-1]["affix"]["replica"] != victim["id"]
        assert [token for chunk in chunks for token in generated(chunk)] == expected
