"""Causal results against transformers, with and without spans."""

import math
from dataclasses import replace

import pytest
import torch

from affix.engine import Engine, Layout, Message, Part, Request, Reuse, Sampling
from support.dense_reuse import dense_model, dense_reuse
from support.engines import assert_idle, empty_engine, packed, request, span, text
from support.tiny_models import CAUSAL_FAMILIES, RECENT_FAMILIES, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
A, B, C = span(1, 40), span(2, 23), span(3, 50)
MIXED = (text(4, 20), C, text(5, 3), A, B, text(6, 9))


def greedy(source, tokens, count):
    model, tokens = dense_model(source), list(tokens)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[-count:]


def assert_matches_dense(engine, source, asked):
    output = engine.generate(asked)
    dense = dense_reuse(source, asked.layout, output.tokens, output.report.anchors, causal=True)
    expected = dense.logits[asked.layout.prompt_end - 1 : -1]
    assert output.tokens == expected.argmax(-1).tolist()
    torch.testing.assert_close(engine.logits(asked, output.tokens), expected, atol=2e-3, rtol=0)
    return output


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
def test_greedy_output_without_spans_equals_transformers(family):
    engine, prompt = empty_engine(family, token_budget=32), text(0, 75)
    expected = greedy(tiny_model(family), prompt, 20)
    cold, warm = (engine.generate(request(prompt, max_tokens=20)) for _ in range(2))
    assert cold.tokens == warm.tokens == expected
    assert (cold.report.cached_tokens, warm.report.cached_tokens) == (0, 64)
    assert_idle(engine)


@pytest.mark.parametrize("family", [*CAUSAL_FAMILIES, *RECENT_FAMILIES])
@pytest.mark.parametrize("ratio", [0, 0.25])
def test_spans_equal_a_dense_reference(family, ratio):
    engine = empty_engine(family, token_budget=32)
    asked = request(*MIXED, reuse=Reuse(anchor_ratio=ratio))
    output = assert_matches_dense(engine, tiny_model(family), asked)
    assert len(output.report.anchors) == math.ceil(ratio * 113)


@pytest.mark.parametrize("family", ["llama", "mistral", "mpt", "gpt2"])
def test_slices_and_gaps_equal_a_dense_reference(family):
    parts = replace(C, end=20), text(7, 2), replace(C, start=28), A, text(8, 5)
    asked = replace(request(), layout=Layout(packed(*parts, gap=5)))
    output = assert_matches_dense(empty_engine(family, token_budget=32), tiny_model(family), asked)
    assert [(use.id, use.tokens) for use in output.report.spans] == [("span-3", 42), ("span-1", 40)]


@pytest.mark.parametrize("parts", [(C, A, B), (A, A), (span(9, 1),)])
def test_a_prompt_of_spans_alone_answers(parts):
    engine = empty_engine()
    engine.warm([A, B, C])
    output = assert_matches_dense(engine, tiny_model("llama"), request(*parts))
    assert output.report.anchors == (sum(map(len, parts)) - 1,)
    full = engine.generate(request(*parts, reuse=Reuse(anchor_ratio=1)))
    assert full.tokens == greedy(tiny_model("llama"), Layout(packed(*parts)).tokens, 8)


@pytest.mark.parametrize(
    "reuse", [Reuse(cache=False), Reuse(anchor_ratio=1), Reuse(anchor_ratio=0.999)]
)
def test_recomputing_every_token_is_full_attention(reuse):
    asked = request(*MIXED, reuse=reuse)
    expected = greedy(tiny_model("llama"), asked.layout.tokens, 8)
    assert empty_engine().generate(asked).tokens == expected


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 512,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_a_span_at_offset_3000_scores_like_fresh_keys(scaling):
    # With one layer, KV has no context to miss, so reuse must equal plain full attention.
    parameters = {"rope_theta": 10000.0, **scaling}
    folder = tiny_model("llama", num_hidden_layers=1, rope_parameters=parameters)
    asked = replace(request(), layout=Layout(packed(text(1, 8), A, text(2, 4), gap=2992)[:2]))
    layout = asked.layout
    positions = [part.position + i for part in layout.prompt for i in range(len(part))]
    assert layout.prompt[1].position == 3000
    expected = dense_model(folder)(
        torch.tensor([layout.tokens]),
        position_ids=torch.tensor([positions]),
        attention_mask=torch.ones(1, len(positions)),
    )
    logits = Engine(folder, dtype="float32", device_cache=1 << 20).logits(asked)
    torch.testing.assert_close(logits, expected.logits[0, -1:], atol=2e-3, rtol=0)


def test_smollm2_equals_transformers_and_answers_from_a_span():
    engine = Engine(SMOL, dtype="float32", device_cache=64 << 20)
    document = Part("The lighthouse at Skerry Point was painted green in 1921.\n", span=True)
    question = Part("What colour was the lighthouse painted?")
    plain = engine.prompts.chat([Message("user", document.text + question.text)])
    sampling = Sampling(max_tokens=10)
    output = engine.generate(Request(plain, sampling))
    logits = dense_model(SMOL)(torch.tensor([plain.tokens + output.tokens])).logits[0]
    assert output.tokens == logits[len(plain) - 1 : -1].argmax(-1).tolist()

    shared = engine.prompts.chat([Message("user", [document, question])], span_encoding="head")
    assert (
        "green" in assert_matches_dense(engine, SMOL, Request(shared, Sampling(max_tokens=16))).text
    )
    dense_model.cache_clear()
