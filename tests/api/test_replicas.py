"""HTTP requests over several replicas: each is prepared once, and any replica can answer it."""

from collections import Counter
from contextlib import aclosing, closing

import pytest

from affix.cluster.routing.recording import RecordingBackend
from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests import validation
from support.http_calls import chat, complete, fresh, generated, span, text
from support.local_server import local_server
from support.tiny_models import tiny_model

SPANS = [span("The ferry leaves at noon. " * 8), span("The wind is strong today. " * 8), text("?")]


@pytest.fixture
def preparations(monkeypatch):
    """Counts at the ingress and in every engine, since all are in this process."""
    counts = Counter()

    def count(name, label):
        real = getattr(validation, name)

        def counted(*arguments):
            counts[label] += 1
            return real(*arguments)

        monkeypatch.setattr(validation, name, counted)

    count("_check_layout", "validated")
    count("arrange", "arranged")
    return counts


def lose_the_next_replica_to_answer(server, monkeypatch):
    """Returns a list that gets the lost replica's name."""
    generate, lost = server.backend.generate, []

    async def disturbed(requests):
        async with aclosing(generate(requests)) as batches:
            async for outputs in batches:
                if not lost:
                    lost.append(outputs[0].replica)
                    await server.cluster.replicas[lost[0]].close()
                yield outputs

    monkeypatch.setattr(server.backend, "generate", disturbed)
    return lost


def test_each_prompt_is_prepared_once_through_choices_recording_and_failover(
    preparations, monkeypatch, tmp_path
):
    recorders = []

    def record(backend):
        recorders.append(RecordingBackend(backend, tmp_path / "trace.jsonl"))
        return recorders[0]

    with (
        local_server(tiny_model("llama"), more_engines=[{}], wrap=record) as server,
        closing(recorders[0]),
    ):
        chat(server, SPANS)
        assert preparations == {"validated": 1, "arranged": 1}

        preparations.clear()
        lost = lose_the_next_replica_to_answer(server, monkeypatch)
        answer = complete(server, [fresh(), fresh()], n=3, max_tokens=300)
        assert [len(choice["token_ids"]) for choice in answer["choices"]] == [300] * 6
        assert lost and answer["affix"]["replica"] not in lost
        assert preparations == {"validated": 2, "arranged": 2}


def test_an_echoed_and_scored_prompt_with_spans_moves_without_a_change(monkeypatch):
    fields = {"echo": True, "logprobs": 1, "max_tokens": 600}
    with local_server(tiny_model("llama"), more_engines=[{}]) as server:
        (expected,) = complete(server, SPANS, **fields)["choices"]
        lost = lose_the_next_replica_to_answer(server, monkeypatch)
        answer = complete(server, SPANS, **fields)
    assert lost and answer["affix"]["replica"] not in lost
    assert generated(answer) == expected["token_ids"]
    assert answer["choices"][0]["text"] == expected["text"]
    scores = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[1:] == pytest.approx(expected["logprobs"]["token_logprobs"][1:], abs=1e-3)


@pytest.mark.parametrize("pools", [(256, 128), (128, 256)])
def test_without_max_tokens_each_replica_fills_its_own_pool(pools):
    token_bytes = inspect_model(tiny_model("llama")).kv_shape("float32").bytes_per_token
    first, second = ({"device_cache": tokens * token_bytes} for tokens in pools)
    with local_server(tiny_model("llama"), engine=first, more_engines=[second]) as server:
        totals = {}
        for name, address in server.cluster.addresses.items():
            server.portal.call(server.cluster.router.update, {name: address})
            answer = chat(server, "Hi", max_tokens=None)
            assert answer["choices"][0]["finish_reason"] == "length"
            totals[answer["affix"]["replica"]] = answer["usage"]["total_tokens"]
    for total, pool in zip(totals.values(), pools, strict=True):
        assert pool - 16 < total <= pool
