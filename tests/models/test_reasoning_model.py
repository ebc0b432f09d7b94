"""SmolLM3-3B, a real reasoning model: its logits, and its reasoning over HTTP."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from affix.engine import Engine, Request
from support.local_server import MODEL_NAME, local_server
from support.prompts import set_the_date

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM3-3B"
# An example keeps its reasoning short.
OPENING = [
    {"role": "system", "content": "Think in one sentence inside <think></think>. Then answer."},
    {"role": "user", "content": "What is 2 + 3?"},
    {"role": "assistant", "content": "<think>\nThe user wants 2 plus 3, which is 5.\n</think>\n5"},
]
QUESTION = "What is 17 + 25?"
WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


def reference_logits(folder, tokens):
    """In float32, a layer at a time, which halves the memory."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    for whole in (model.model.embed_tokens, model.model.norm, model.lm_head):
        whole.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def test_logits_equal_transformers():
    with Engine(MODEL, device="cpu", dtype="float32", device_cache=2**26) as engine:
        layout = engine.prompts.completion(f"<|im_start|>user\n{QUESTION}<|im_end|>\n")
        answer = engine.prompts.tokenizer.encode("<think>\n17 and 25 make 42.\n</think>\n42")
        found, folder = engine.logits(Request(layout), answer), engine.prompts.spec.folder
    del engine
    gc.collect()
    expected = reference_logits(folder, [*layout.tokens, *answer])[len(layout) - 1 : -1]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def test_reasoning_leads_to_an_answer_a_format_and_a_call(monkeypatch):
    set_the_date(monkeypatch, 2025, 7, 8)  # The template prints it, so answers change with it.
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    schema["additionalProperties"] = False
    shape = {"type": "json_schema", "json_schema": {"name": "sum", "schema": schema}}
    requests = [
        (QUESTION, {}),
        # A model that isn't told of the format is forced into it, and may then write any number.
        (f'{QUESTION} Answer in JSON, with the key "sum".', {"response_format": shape}),
        ("What's the weather in Oslo?", {"tools": [{"type": "function", "function": WEATHER}]}),
    ]

    def ask(request):
        question, fields = request
        [choice] = server.openai.chat.completions.create(
            model=MODEL_NAME,
            messages=[*OPENING, {"role": "user", "content": question}],
            temperature=0,
            max_tokens=120,
            timeout=800,
            **fields,
        ).choices
        print(choice)
        return choice

    engine = {"quantization": "int4", "device_cache": 2**29}
    with (
        local_server(MODEL, engine=engine, reasoning_parser="auto") as server,
        ThreadPoolExecutor(3) as pool,
    ):
        answer, formatted, calling = choices = list(pool.map(ask, requests))
    assert [choice.finish_reason for choice in choices] == ["stop", "stop", "tool_calls"]
    assert "42" in answer.message.reasoning and "42" in formatted.message.reasoning
    assert len(calling.message.reasoning.split()) > 3
    for message in (choice.message for choice in choices):
        assert "think>" not in message.reasoning + (message.content or "")
    assert "42" in answer.message.content
    assert json.loads(formatted.message.content) == {"sum": 42}
    [call] = calling.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
