"""`--discover` through HTTP."""

import random
import string
from functools import partial

import pytest

from affix.cluster.api import discovery
from affix.engine.text.discovery import SpanFinder
from support.http_calls import cached, chat, fresh, generated, ok, refusal, user
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for

_random = random.Random(0)
DOCUMENTS = ["".join(_random.choices(string.ascii_lowercase + " ", k=500)) for _ in range(2)]


@pytest.fixture(scope="module")
def discovering():
    with local_server(tiny_model("llama"), discover=True) as running:
        yield running


def question(number):
    """Both documents, behind an opening that defeats the exact prefix cache."""
    order = DOCUMENTS if number % 2 else DOCUMENTS[::-1]
    return f"{number}: {'!' * number}\n" + "\n".join(order) + f"\nAnd {number}?"


def warm_up(server, **fields):
    """Asks until the documents are spans, and returns the next answer."""
    answers = [chat(server, question(number), max_tokens=1, **fields) for number in range(8)]
    assert answers[0]["affix"]["spans"] == []
    return answers[-1]


def ids(answer):
    return {span["id"] for span in answer["affix"]["spans"]}


def listed(server, **params):
    return {span["id"]: span for span in ok(server.http.get("/v1/spans", params=params))["data"]}


def test_recurring_text_becomes_spans_with_anchors(discovering):
    answer = warm_up(discovering)

    spans = answer["affix"]["spans"]
    covered = sum(span["tokens"] for span in spans)
    assert covered >= 800 and all(span["discovered"] for span in spans)
    assert answer["affix"]["recomputed_tokens"] == -(-covered // 5)
    assert cached(answer) >= 0.75 * covered
    for id in ids(answer):
        assert listed(discovering)[id]["discovered"]
        found = ok(discovering.http.get(f"/v1/spans/{id}"))["text"]
        assert any(found[40:-40] in question(number) for number in (0, 1))

    exact = chat(discovering, question(9), cache=False)
    assert exact["affix"]["spans"] == []
    assert generated(chat(discovering, question(9), anchor_ratio=1)) == generated(exact)
    direct = chat(discovering, question(10), anchor_ratio=0)
    assert (
        direct["prompt_token_ids"]
        == chat(discovering, question(10), cache=False)["prompt_token_ids"]
    )
    assert ids(direct) and direct["affix"]["recomputed_tokens"] == 0


def test_a_conversation_keeps_its_exact_prefix(discovering):
    messages, salt = user(DOCUMENTS[0]), fresh()
    for turn in range(6):
        answer = chat(discovering, "", messages=messages, cache_salt=salt, max_tokens=1)
        assert answer["affix"]["spans"] == []
        assert turn == 0 or cached(answer) >= 500
        messages += [{"role": "assistant", "content": f"Reply {turn}"}, *user(f"Turn {turn}")]


def test_salts_neither_share_nor_show_their_spans(discovering):
    salt = fresh()
    secret = fresh(32).join(DOCUMENTS)[250:750]
    for number in range(8):
        answer = chat(
            discovering, f"{'?' * number}{number} {secret}", cache_salt=salt, max_tokens=1
        )
    [id, *_] = ids(answer)

    assert ids(chat(discovering, secret, cache_salt=fresh())) == set()
    assert listed(discovering)[id]["preview"] == ""
    assert listed(discovering, cache_salt=salt)[id]["preview"][20:] in secret

    ok(discovering.http.delete(f"/v1/spans/{id}"))
    refusal(discovering.http.get(f"/v1/spans/{id}"), 404)
    wait_for(lambda: id not in discovering.replica()["spans"])


def test_spans_of_a_diffusion_model_are_discovered_and_expire(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(discovery, "SpanFinder", partial(SpanFinder, clock=lambda: now[0]))
    with local_server(tiny_model("llada"), discover=True, discovery_ttl=1) as server:
        found = ids(warm_up(server))
        assert found and found <= server.replica()["spans"].keys()

        now[0] += 2
        wait_for(lambda: not server.replica()["spans"])
        assert listed(server) == {}
