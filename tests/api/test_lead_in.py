"""Lead-ins, and conversations with anchors, through HTTP."""

import random
import string
from itertools import pairwise

import pytest

from support.http_calls import (
    cached,
    chat,
    complete,
    fresh,
    generated,
    ok,
    refusal,
    sources,
    span,
    text,
    user,
)

SAMPLE = "Boats leave the <north> quay at dawn."


def test_a_requests_lead_in_is_part_of_the_key_and_of_no_count(server):
    parts = [span(fresh(40)), text("?")]
    usual = complete(server, parts)
    first, again = (complete(server, parts, lead_in=SAMPLE) for _ in range(2))
    assert (sources(first), sources(again)) == (["computed"], ["device"])
    assert generated(first) == generated(again)
    assert first["usage"]["prompt_tokens"] == usual["usage"]["prompt_tokens"]
    assert cached(again) == again["affix"]["spans"][0]["tokens"] == 40
    assert sources(complete(server, parts, span_encoding="primed")) == ["device"]


def test_a_declared_span_is_warmed_and_read_behind_its_own_lead_in(server):
    words = fresh(40)
    body = {"text": words, "lead_in": SAMPLE, "warm": True}
    id = ok(server.http.post("/v1/spans", json=body))["id"]
    assert server.replica()["spans"][id] == 40
    ok(server.http.post("/v1/spans", json={"text": words}))
    assert ok(server.http.get(f"/v1/spans/{id}"))["lead_in"] == SAMPLE

    by_id = [text("See "), {"type": "span", "id": id}, text("?")]
    for answer in (
        complete(server, by_id),
        complete(server, by_id, lead_in="Another sample."),
        complete(server, [span(words), text("?")], lead_in=SAMPLE),
    ):
        assert sources(answer) == ["device"]


def test_a_schemas_modules_are_warmed_and_read_behind_its_lead_in(server):
    words = fresh(40)
    attribute = SAMPLE.replace("<", "&lt;")
    source = f'<schema name="s" lead_in="{attribute}"><module name="m">{words}</module></schema>'
    ok(server.http.put("/v1/schemas/sampled?warm=true", content=source))
    prompt = '<prompt schema="sampled"><m/>When?</prompt>'
    assert sources(complete(server, prompt, prompt_format="pml")) == ["device"]
    assert sources(complete(server, [span(words), text("?")], lead_in=SAMPLE)) == ["device"]
    assert sources(complete(server, [span(words), text("?")])) == ["computed"]


@pytest.mark.parametrize("lead_in", ["x" * 2049, "x" * 40_000, 7])
def test_a_bad_lead_in_is_named_and_declares_nothing(server, lead_in):
    before = ok(server.http.get("/v1/spans"))
    for route, body in [("spans", {"text": fresh()}), ("completions", {"prompt": "a"})]:
        response = server.http.post(f"/v1/{route}", json=body | {"lead_in": lead_in})
        assert "lead_in" in refusal(response, 400)
    assert ok(server.http.get("/v1/spans")) == before


def test_a_diffusion_model_takes_no_lead_in(diffusion_server):
    response = diffusion_server.http.post("/v1/spans", json={"text": "a", "lead_in": SAMPLE})
    assert "needs a causal model" in refusal(response, 400)


def converse(server, opening, **fields):
    """Asks four turns, and checks what the later ones compute."""
    messages, answers = user(opening), []
    for turn in range(4):
        answer = chat(server, "", messages=messages, return_prompt_pieces=True, **fields)
        answers.append(answer)
        messages += [{"role": "assistant", "content": f"Reply {turn}"}, *user(f"Turn {turn}")]
    assert answers[0]["affix"]["recomputed_tokens"] >= 150
    for earlier, answer in pairwise(answers):
        assert cached(answer) > earlier["usage"]["prompt_tokens"] - 16
        assert answer["affix"]["recomputed_tokens"] < 16
        pieces = answer["affix"]["prompt_pieces"]
        assert sum(each["tokens"] for each in pieces if each["kind"] == "cached") == cached(answer)
    return answers


def documents():
    draw = random.Random(0)
    return ["".join(draw.choices(string.ascii_lowercase + " ", k=500)) for _ in range(2)]


def test_the_router_sees_a_conversations_anchored_history(server, monkeypatch):
    router, asked = server.cluster.router, []
    assign = router.assign
    monkeypatch.setattr(router, "assign", lambda *args: asked.append(args[0]) or assign(*args))
    converse(server, [*map(span, documents()), text("Which?")], anchor_ratio=0.2)
    server.wait_until_idle()
    history = [item.key for item in asked[-1].prefix]
    assert len(history) > 200 // 16 and set(history) <= server.engine.resident().keys()
