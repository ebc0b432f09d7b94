"""The fields and routes that people bring from vLLM and llama.cpp."""

import json
import re
import shutil
from importlib.metadata import version

import pytest
import tokenizers
import torch

from support.http_calls import (
    cached,
    chat,
    complete,
    fresh,
    generated,
    ok,
    refusal,
    span,
    text,
    user,
)
from support.local_server import local_server
from support.tiny_models import reference_model, tiny_model

FREE = {"max_tokens": 60, "ignore_eos": False, "temperature": 1, "seed": 3}
CONSTRAINTS = [
    ("json", {"enum": [[1], [2]]}, r"\s*\[\s*[12]\s*]\s*"),
    ("json", json.dumps({"const": 7}), "7"),
    ("choice", ["ja", 'n"ø/'], 'ja|n"ø/'),
    ("regex", r"\d{3}/[a-c]", "[0-9]{3}/[a-c]"),
    ("grammar", 'root ::= "x" [0-9] ("a" | "b")', "x[0-9][ab]"),
    ("grammar", 'start: "y" /[0-9]/', "y[0-9]"),
]


@pytest.mark.parametrize(("kind", "value", "pattern"), CONSTRAINTS)
def test_structured_outputs_and_their_older_names(server, kind, value, pattern):
    written = complete(server, "Go", **FREE, structured_outputs={kind: value})["choices"][0]["text"]
    said = chat(server, "Go", **FREE, **{f"guided_{kind}": value})["choices"][0]["message"][
        "content"
    ]
    assert re.fullmatch(pattern, written) and re.fullmatch(pattern, said)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_regex": "("}, "`guided_regex` can't be enforced"),
        ({"guided_grammar": "root ::= missing"}, "`guided_grammar` can't be read"),
        ({"guided_json": "[1]"}, "a schema is an object"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "give one output format"),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens must be from 0 to 3"),
        ({"prompt_logprobs": 1, "stream": True}, "can't be streamed"),
    ],
)
def test_what_is_wrong_is_named(server, fields, cause):
    assert cause in refusal(server.http.post("/v1/completions", json={"prompt": "a", **fields}))


def test_min_tokens_holds_off_end_tokens_and_stop_strings(server):
    eager = {"ignore_eos": False, "max_tokens": 20, "min_tokens": 5}
    tokens = generated(complete(server, "Go", **eager, logit_bias={258: 100}))
    assert tokens.index(258) == 5
    stopped = complete(server, "Go", **eager, logit_bias={ord("a"): 100}, stop="a")
    assert stopped["choices"][0]["text"] == "aaaaa"
    assert complete(server, "Go", **eager, guided_choice=["a"])["choices"][0]["text"] == "a"


def test_prompt_logprobs_equal_transformers(server):
    tokens = list(b"The ferry")
    first, *rows = complete(server, tokens, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    expected = (
        reference_model(tiny_model("llama"))(torch.tensor([tokens])).logits[0].log_softmax(-1)
    )
    assert first is None
    for row, token, scores in zip(rows, tokens[1:], expected, strict=False):
        assert row[str(token)]["logprob"] == pytest.approx(float(scores[token]), abs=1e-3)
        assert row[str(int(scores.argmax()))]["rank"] == 1
    answer = chat(server, "Hi", prompt_logprobs=0)
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]


def test_truncation_keeps_the_prompts_end(server):
    def kept(prompt, count):
        return bytes(
            complete(server, prompt, truncate_prompt_tokens=count)["choices"][0]["prompt_token_ids"]
        )

    assert (kept("abcdefgh", 3), kept("abc", 9)) == (b"fgh", b"abc")
    assert kept([text("ab"), span("cdefg"), text("h")], 4) == b"efgh"
    assert generated(complete(server, "abcdefgh", truncate_prompt_tokens=3)) == generated(
        complete(server, "fgh")
    )
    with local_server(tiny_model("llama"), engine={"max_model_len": 64}) as short:
        assert complete(short, "a" * 900, truncate_prompt_tokens=-1)["usage"]["total_tokens"] == 64


def test_cache_prompt_is_cache(server):
    prompt = fresh()
    complete(server, prompt)
    assert cached(complete(server, prompt, cache_prompt=True)) > 0
    assert cached(complete(server, prompt, cache_prompt=False, id_slot=-1)) == 0


def test_tokens_with_a_start_token_or_without(tmp_path):
    def tokenize(**body):
        return ok(server.http.post("/tokenize", json=body))

    shutil.copytree(tiny_model("llama"), tmp_path, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    start = [("<|endoftext|>", 256)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=start
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with local_server(tmp_path, engine={"max_model_len": 64}) as server:
        for add in (True, False):
            expected = tokenizer.encode("Hé", add_special_tokens=add)
            answer = tokenize(prompt="Hé", add_special_tokens=add, return_token_strs=True)
            assert (answer["tokens"], answer["token_strs"]) == (expected.ids, expected.tokens)
            assert (
                complete(server, "Hé", add_special_tokens=add)["choices"][0]["prompt_token_ids"]
                == expected.ids
            )
            prompt = chat(server, "Hi", add_special_tokens=add)["prompt_token_ids"]
            assert prompt == tokenize(messages=user("Hi"), add_special_tokens=add)["tokens"]
            assert (prompt[0] == 256) == add
        assert tokenize(prompt="a" * 200)["count"] == 201
        assert ok(server.http.post("/detokenize", json={"tokens": expected.ids})) == {
            "prompt": "Hé"
        }
        assert "outside" in refusal(server.http.post("/detokenize", json={"tokens": [9999]}))
        assert "either" in refusal(server.http.post("/tokenize", json={}))
        assert ok(server.http.get("/version")) == {"version": version("affix-serve")}
