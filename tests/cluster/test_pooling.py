"""Embeddings and reranking from a real server, against transformers and the real clients."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from affix.actors.pooler import Pooler
from affix.engine.models.spec import DEFAULT_MODEL
from support.server import Server, titled

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
KEY = "a-key-of-some-length"
TEXTS = [f"Ferry {n} leaves Hestøy at 07:{n:02}." + " It is late." * (n % 7) for n in range(40)]


@pytest.fixture(scope="module")
def server():
    models = {"embedding_model": EMBEDDER, "rerank_model": RERANKER}
    with Server(DEFAULT_MODEL, api_key=KEY, device_cache="128MiB", **models) as running:
        yield running


@torch.no_grad()
def mean_pooled(texts):
    inputs = AutoTokenizer.from_pretrained(EMBEDDER)(texts, padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(EMBEDDER)(**inputs).last_hidden_state
    summed = (states * inputs.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(summed), int(inputs.attention_mask.sum())


def embed(server, texts, **options):
    answer = server.openai.embeddings.create(model=EMBEDDER, input=texts, **options)
    return torch.tensor([each.embedding for each in answer.data]), answer.usage.prompt_tokens


def test_embeddings_equal_transformers_alone_and_batched(server):
    wanted, tokens = mean_pooled(TEXTS)
    for options in {}, {"encoding_format": "float", "dimensions": 384}:
        vectors, counted = embed(server, TEXTS, **options)
        torch.testing.assert_close(vectors, wanted, atol=1e-5, rtol=0)
        assert counted == tokens
    with ThreadPoolExecutor(8) as callers:
        singly = torch.cat([*callers.map(lambda text: embed(server, text)[0], TEXTS)])
    torch.testing.assert_close(singly, wanted, atol=1e-5, rtol=0)
    assert f'pooled_tokens_total{{model_name="{EMBEDDER}"}}' in server.http.get("/metrics").text


@torch.no_grad()
def test_reranking_equals_transformers(server):
    query = "When does ferry 17 leave?"
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    pairs = tokenizer([query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(RERANKER)(**pairs).logits[:, 0]
    body = {"query": query, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 30}
    results = server.http.post("/v1/rerank", json=body | {"return_documents": True}).json()
    indices = [each["index"] for each in results["results"]]
    scores = [each["relevance_score"] for each in results["results"]]
    assert indices[0] == 17 and len(indices) == 30 and scores == sorted(scores, reverse=True)
    assert scores == pytest.approx(logits[indices].sigmoid().tolist(), abs=1e-4)
    assert results["results"][0]["document"] == {"text": TEXTS[17]}


def test_what_is_too_long_is_refused_by_its_index(server):
    assert embed(server, "word " * 254)[1] == 256
    for text, size in ("word " * 255, "257 tokens"), ("word " * 10**6, "5,000,000 characters"):
        with pytest.raises(openai.BadRequestError, match=rf"input\[40\] has {size}"):
            embed(server, [*TEXTS, text])
    for more in {"query": "word " * 300}, {"query": "Why?", "max_tokens_per_doc": 100}:
        body = {"documents": ["Short.", "word " * 300], **more}
        assert server.http.post("/v2/rerank", json=body).json()["error"]["param"] == "documents[1]"


def test_mistakes_name_what_to_change(server):
    for body, status, cause in [
        ({"input": [[791, 44]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": "a", "model": "text-embedding-ada-002"}, 404, EMBEDDER),
        ({"input": "a", "dimensions": 64}, 400, "384 dimensions"),
        ({"input": []}, 400, "at least 1"),
        ({"input": ["a"] * 2049}, 400, "at most 2048"),
    ]:
        response = server.http.post("/v1/embeddings", json=body)
        assert response.status_code == status and cause in response.json()["error"]["message"]
    keyless = server.http.post("/v1/embeddings", json={}, headers={"Authorization": ""})
    assert keyless.status_code == 401
    assert server.openai.models.retrieve(RERANKER).max_model_len == 512


@pytest.mark.parametrize(("task", "name"), [("embedding", RERANKER), ("rerank", EMBEDDER)])
def test_a_model_of_the_other_kind_is_refused(task, name):
    with pytest.raises(ValueError, match="it is"):
        object.__new__(Pooler)._load(task, name, torch.get_num_threads())


def test_the_example_answers_from_cached_chunks(server):
    environ = {"AFFIX_URL": server.url, "AFFIX_API_KEY": KEY, "NO_PROXY": "127.0.0.1"}
    environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    example = Path(__file__).parents[2] / "examples/rag.py"
    ran = subprocess.run(
        [sys.executable, example], env=os.environ | environ, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    print(ran.stdout)
    counts = re.findall(r"(\d+) of (\d+) prompt tokens cached", ran.stdout)
    assert len(counts) == 2 and all(int(cached) > int(whole) / 2 for cached, whole in counts)


def test_a_request_waits_for_a_killed_replicas_successor(server):
    before = embed(server, TEXTS[0])[0]
    [replica] = titled(":embedding", server.processes())
    replica.kill()
    torch.testing.assert_close(embed(server, TEXTS[0])[0], before)
