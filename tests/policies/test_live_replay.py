"""A real server records its requests, and the simulator must predict its hit rate."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from affix.cluster.cli import main
from affix.policies.simulator import read_trace
from support.http_calls import complete, span, text
from support.server import Server
from support.tiny_models import tiny_model

pytestmark = pytest.mark.slow

PLUGIN = """
from affix.policies.cache import LRU

class Failing(LRU):
    def evict(self):
        raise RuntimeError("out of ideas")
"""


def letters(rng, count):
    return "".join(rng.choices("abcdefghij ", k=count))


def act_as_user(server, documents, seed):
    """Asks about Zipf-popular documents, and carries on two conversations in between."""
    rng = random.Random(seed)
    weights = [1 / rank for rank in range(1, len(documents) + 1)]
    conversations = [[], []]
    # Enough that no one race between users moves the hit rate by much.
    for _ in range(320):
        if rng.random() < 0.6:
            chosen = dict.fromkeys(rng.choices(documents, weights, k=2))
            complete(
                server, [*map(span, chosen), text(letters(rng, 24))], cache=rng.random() > 0.05
            )
        else:
            tokens = rng.choice(conversations)
            if len(tokens) > 300:
                tokens.clear()
            tokens += rng.choices(range(32, 120), k=50)
            tokens += complete(server, tokens, max_tokens=20)["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("eviction", "replayed", "replicas"),
    [("adaptive", "adaptive", 1), ("lru", "lru", 2), ("my_module:Failing", "lru", 1)],
)
def test_a_replay_predicts_the_device_hit_rate(tmp_path, capsys, eviction, replayed, replicas):
    (tmp_path / "my_module.py").write_text(PLUGIN)
    rng = random.Random(0)
    documents = [letters(rng, rng.randint(80, 220)) for _ in range(40)]
    path = tmp_path / "trace.jsonl"
    with Server(
        tiny_model("llama"),
        environ={"PYTHONPATH": str(tmp_path)},
        eviction=eviction,
        replicas=replicas,
        device_cache="1MiB",
        record_trace=path,
    ) as server:
        server.wait_for_replicas(replicas)
        with ThreadPoolExecutor(3) as users:
            list(users.map(lambda seed: act_as_user(server, documents, seed), range(3)))
        server.wait_until_idle()
        cluster = server.cluster()
        cache = cluster["cache"]
        assert {replica["eviction"]["policy"] for replica in cluster["replicas"]} == {replayed}
        assert {tier["eviction"]["configured"] for tier in cluster["tiers"]} == {eviction}
        assert ("out of ideas" in server.log) == ("Failing" in eviction)

    assert not any(document[:20] in path.read_text() for document in documents)
    trace = read_trace(path)
    assert trace.footprint > 2 * replicas * trace.recording.pages
    capsys.readouterr()
    main(["simulate", str(path), "--policy", replayed, "--json"])
    [result] = json.loads(capsys.readouterr().out)
    live = cache["hit_tokens"]["device"] / cache["queried_tokens"]
    print(f"{eviction}: live {live:.1%}, replayed {result['device_token_hit_rate']:.1%}")
    assert result["tokens"] == cache["queried_tokens"]
    # A replay overrates the policy that learns by up to three points, even with users in turn.
    tolerance = 0.04 if replayed == "adaptive" else 0.02
    assert result["device_token_hit_rate"] == pytest.approx(live, abs=tolerance)
