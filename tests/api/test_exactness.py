"""A prompt is exact unless someone asked for reuse, in every dialect and on both kinds of model."""

import random
from dataclasses import replace

import pytest
import torch

from affix.engine import Engine, Layout, Request, Reuse
from affix.engine.requests.layout import Private
from support.dense_reuse import dense_reuse
from support.http_calls import chat, fresh, generated, ok, text, user
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.tool_templates import tool_model

PASSAGES = [f"Passage {n}: " + " ".join(str(n * 37 + k) for k in range(20)) for n in range(4)]
MARKER = {"cache_control": {"type": "ephemeral"}}
ANSWER = 8


class Recorder:
    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    async def generate(self, requests):
        [self.request], self.tokens = requests, []
        async for outputs in self._backend.generate(requests):
            self.tokens += [token for output in outputs for token in output.tokens]
            yield outputs


def chat_body(draw, passages, **mark):
    split = draw.randrange(len(passages) + 1)
    parts = [text(each) | MARKER | mark for each in passages[split:]]
    documents = [{"title": "T", "text": each} | mark for each in passages[:split]]
    body = {"messages": user([*parts, text("Why?")]), "documents": documents}
    return "/v1/chat/completions", body | {"max_tokens": ANSWER}


def messages_body(draw, passages, **mark):
    def block(words):
        document = {"type": "document", "source": {"type": "text", "data": words}, "title": "T"}
        found = {"type": "search_result", "source": "a.md", "content": [text(words)]}
        return draw.choice([document, found, text(words)]) | MARKER | mark

    return "/v1/messages", {
        "messages": user([*map(block, passages), text("Why?")]),
        "max_tokens": ANSWER,
    }


def responses_body(draw, passages, **mark):
    parts = [{"type": "input_text", "text": each} | mark for each in passages]
    body = {"input": [*user(parts), *user("Why?")], "instructions": draw.choice(PASSAGES)}
    return "/v1/responses", body | {"max_output_tokens": ANSWER, "prompt_cache_key": "same"}


DIALECTS = [chat_body, messages_body, responses_body]


@pytest.fixture(scope="module", params=["llama", "llada", "modernbert"])
def recorded(request):
    """A server that holds every passage, undeclared for matching; its recorder; a second engine."""
    model, held = tiny_model(request.param), []
    with (
        local_server(model, wrap=lambda real: held.append(Recorder(real)) or held[0]) as server,
        Engine(model, device="cpu", dtype="float32", device_cache=2**25) as engine,
    ):
        documents = [{"name": str(n), "text": each} for n, each in enumerate(PASSAGES)]
        ok(server.http.put("/v1/collections/all", json={"documents": documents, "warm": True}))
        yield server, held[0], engine


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("seed", range(3))
def test_an_unmarked_requests_logits_are_full_attentions(recorded, dialect, seed):
    server, recorder, engine = recorded
    passages = random.Random(seed).choices(PASSAGES, k=seed + 1)
    options = {"temperature": 0, "ignore_eos": True, "anchor_ratio": [None, 0, 0.3][seed]}
    options |= {"block_length": ANSWER // 2} if engine.info.diffusion else {}

    # The marked request comes first, so that its KV is there to be misused.
    for mark, cache in (({"span": True}, True), ({}, True), ({"span": True}, False)):
        route, body = dialect(random.Random(seed), passages, **mark)
        answer = ok(server.http.post(route, json=body | options | {"cache": cache}))
        request = recorder.request
        logits = engine.logits(request)
        assert bool(answer["affix"]["spans"]) == bool(mark)
        if mark and cache:
            continue

        flat = Layout((Private(tuple(request.layout.tokens[: request.layout.prompt_end]), 0),))
        flat = replace(flat, suffix=request.layout.suffix)
        masks = [engine.spec.mask_token] * ANSWER if engine.info.diffusion else []
        dense = dense_reuse(engine.spec.folder, flat, masks, causal=not masks).logits
        first = flat.prompt_end - (not masks)
        torch.testing.assert_close(logits, dense[first : first + len(logits)], atol=1e-3, rtol=0)
        uncached = replace(request.denoising, cache="none" if masks else None)
        plain = Request(flat, request.sampling, Reuse(cache=False), uncached)
        assert recorder.tokens == engine.generate(plain).tokens


def test_a_diffusion_cache_that_the_request_names_stays_on():
    with local_server(tiny_model("llada")) as server:
        fields = {"max_tokens": 32, "block_length": 8, "cache": False}
        answers = [
            [generated(chat(server, words, **fields, diffusion_cache=mode)) for words in PASSAGES]
            for mode in (None, "none", "dual")
        ]
    assert answers[0] == answers[1] != answers[2]


def test_declared_text_has_one_set_of_settings_however_it_arrives(tmp_path):
    words, settings = fresh(100), {"anchor_ratio": 0.1, "lead_in": "Boats leave.", "warm": True}
    document = {"type": "document", "source": {"type": "text", "data": f"{words}\n"}}
    found = {"type": "search_result", "content": [text(words)]}
    marked = {"type": "input_text", "text": words, "span": True}

    def arrivals(**mark):
        yield "chat/completions", {"messages": user("Why?"), "documents": [{"text": words} | mark]}
        for block in (document, found):
            yield "messages", {"messages": user([block | mark, text("Why?")])}
        yield "completions", {"prompt": [text(f" {words}\n") | mark, text("Why?")]}
        yield "responses", {"input": user([marked, text("Why?")]), "max_output_tokens": 1}

    with local_server(tool_model(tmp_path)) as server:
        for match, mark in ((False, {"span": True}), (True, {"span": True}), (True, {})):
            body = {"documents": [{"name": "ferry", "text": words}], "match": match, **settings}
            ok(server.http.put("/v1/collections/island", json=body))
            for route, body in arrivals(**mark):
                body |= {"max_tokens": 1, "return_prompt_pieces": True}
                report = ok(server.http.post(f"/v1/{route}", json=body))["affix"]
                [used] = report["spans"]
                assert (used["collection"], used["name"]) == ("island", "ferry")
                assert used["source"] == "device"
                if pieces := report.get("prompt_pieces"):
                    assert sum(piece["tokens"] for piece in pieces if "anchor" in piece) == 10
