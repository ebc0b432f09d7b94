"""Diffusion models through HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.http_calls import (
    cached,
    chat,
    complete,
    fresh,
    generated,
    refusal,
    sources,
    span,
    text,
    user,
)
from support.local_server import local_server
from support.tiny_models import tiny_model


def test_diffusion_fixtures_match_alone_and_concurrently(diffusion_server):
    expected = json.loads((diffusion_server.engine.spec.folder / "expected.json").read_text())
    cases = [(prompt, case) for prompt in expected["prompts"] for case in prompt["cases"]]

    def fields(case):
        return {
            "max_tokens": expected["gen_length"],
            "confidence_threshold": expected["threshold"],
            "block_length": case["block_length"],
            "diffusion_cache": case["mode"],
        }

    def chatted(prompt, case):
        answer = chat(diffusion_server, "", messages=prompt["messages"], **fields(case))
        assert answer["prompt_token_ids"] == prompt["prompt_ids"]
        return generated(answer)

    def streamed(prompt, case):
        chunks = complete(diffusion_server, prompt["text"], stream=True, **fields(case))
        return [token for chunk in chunks for token in generated(chunk)]

    wanted = [case["output_ids"] for _, case in cases]
    assert [chatted(*pair) for pair in cases] == wanted
    with ThreadPoolExecutor(len(cases)) as threads:
        assert list(threads.map(lambda pair: streamed(*pair), cases)) == wanted


def test_diffusion_shares_spans_on_both_sides(diffusion_server):
    prompt = [span(fresh(50)), text(" Q: ")]
    fields = {"suffix": [text(" "), span(fresh(50))], "max_tokens": 12, "block_length": 8}
    cold, warm = (complete(diffusion_server, prompt, **fields) for _ in range(2))

    assert (sources(cold), sources(warm)) == (["computed"] * 2, ["device"] * 2)
    assert generated(cold) == generated(warm)
    tokens = sum(used["tokens"] for used in warm["affix"]["spans"])
    assert warm["affix"]["recomputed_tokens"] == -(-tokens // 5) == tokens - cached(warm)
    exact = generated(complete(diffusion_server, prompt, cache=False, **fields))
    assert generated(complete(diffusion_server, prompt, anchor_ratio=1, **fields)) == exact


def test_mask_text_stays_text(diffusion_server):
    mask = diffusion_server.engine.spec.mask_token
    written = diffusion_server.engine.prompts.tokenizer.decode([mask])
    answer = chat(diffusion_server, [text(written), span(written)], steps_per_block=2)
    assert mask not in answer["prompt_token_ids"] + generated(answer)


@pytest.mark.parametrize(
    "fields", [{"logprobs": True}, {"response_format": {"type": "json_object"}}]
)
def test_causal_options_are_refused(diffusion_server, fields):
    response = diffusion_server.http.post(
        "/v1/chat/completions", json={"messages": user("Hi"), **fields}
    )
    assert "causal" in refusal(response)


def test_a_masked_lm_has_one_start_and_end_token_wherever_a_span_is():
    start, end, words = 256, 257, fresh()
    with local_server(tiny_model("modernbert")) as server:
        for before in ("", "See ", "See\n", "glued"):
            answer = chat(server, [text(before), span(words)], suffix=[span(words)])
            assert answer["prompt_token_ids"] == [start, *f"{before}{words}{words}".encode(), end]
            assert len({used["id"] for used in answer["affix"]["spans"]}) == 1
