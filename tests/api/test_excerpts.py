"""Parts of documents, found in plain prompts, with a real tokenizer and the stock splitters."""

import random
import shutil
import textwrap
import unicodedata
from contextlib import closing

import pytest
import torch
from huggingface_hub import hf_hub_download

from affix.kvstore.tiers.store import LocalStore
from support.dense_reuse import dense_reuse
from support.http_calls import cached, chat, complete, fresh, generated, ok, sources
from support.local_server import local_server
from support.scripted import scripted_server
from support.tiny_models import tiny_model
from support.waiting import wait_for

WORDS = [
    "ferry",
    "harbour",
    "lamp",
    "keeper",
    "north",
    "winter",
    "boats",
    "café",
    "naïve",
    "港口",
    "1871",
    "tide",
    "rope",
    "(old)",
    "net",
]
TOKENIZERS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]


def prose(seed, paragraphs, sentences=6):
    draw = random.Random(seed)

    def sentence():
        return " ".join(draw.choices(WORDS, k=draw.randint(6, 14))).capitalize() + "."

    return "\n\n".join(" ".join(sentence() for _ in range(sentences)) for _ in range(paragraphs))


def put(server, name, documents, **settings):
    named = [{"name": key, "text": words} for key, words in documents.items()]
    body = {"documents": named, "match": True, "warm": True} | settings
    ok(server.http.put(f"/v1/collections/{name}", json=body))
    if body["warm"]:
        wait_for(lambda: server.http.get(f"/v1/collections/{name}").json()["warming"] == "done")


@pytest.fixture(scope="module", params=TOKENIZERS)
def served(request, tmp_path_factory):
    """A tiny model with a published tokenizer, and files of which one outgrows its context."""
    folder = tmp_path_factory.mktemp("excerpts")
    shutil.copytree(tiny_model("llama", vocab_size=49_280), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(request.param, name), folder / name)
    documents = {"a.txt": prose(1, 9), "b.txt": prose(2, 12), "long.txt": prose(3, 60)}
    with local_server(folder, engine={"max_model_len": 2048}) as server:
        put(server, "island", documents)
        yield server, documents


def langchain(words, size):
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    return RecursiveCharacterTextSplitter(chunk_size=size, chunk_overlap=200).split_text(words)


def llama_index(words, size):
    from llama_index.core.node_parser import TokenTextSplitter

    return TokenTextSplitter(chunk_size=size, chunk_overlap=200, tokenizer=list).split_text(words)


def anywhere(words, size):
    return [words[at : at + size] for at in range(7, len(words) - size, size - 200)]


@pytest.mark.parametrize("split", [langchain, llama_index, anywhere])
def test_any_splitters_chunks_are_cached_on_the_first_request(served, split):
    server, documents = served
    chunks = [(name, each) for name, words in documents.items() for each in split(words, 1000)]
    picked = random.Random(0).sample([each for each in chunks if len(each[1]) > 600], 4)
    prompt = f"{fresh(8)} Context:\n" + "\n\n".join(chunk for _, chunk in picked) + "\n\nWhy?"
    answer = chat(server, prompt)

    assert answer["prompt_token_ids"] == chat(server, prompt, cache=False)["prompt_token_ids"]
    uses = answer["affix"]["spans"]
    assert [(use["collection"], use["name"]) for use in uses] == [("island", n) for n, _ in picked]
    for use, (name, chunk) in zip(uses, picked, strict=True):
        named = documents[name][slice(*use["range"])]
        assert named in chunk and len(named) > 0.9 * len(chunk) and use["source"] == "device"
    tokens = sum(len(server.engine.prompts.tokenizer.encode(chunk)) for _, chunk in picked)
    assert sum(use["tokens"] for use in uses) > 0.9 * tokens


@pytest.mark.parametrize(
    "respace",
    [
        lambda words: words.replace("\n", "\r\n"),
        lambda words: textwrap.fill(words, 80),
        lambda words: textwrap.indent(textwrap.fill(words, 100), "    "),
        lambda words: words.replace(". ", ".  "),
    ],
    ids=["line ends", "wrapped", "indented", "two spaces"],
)
def test_other_whitespace_costs_only_the_tokens_around_it(served, respace):
    server, documents = served
    answer = complete(server, fresh(8) + " " + respace(documents["a.txt"][:2500]) + " Why?")
    [use] = answer["affix"]["spans"]
    assert use["tokens"] > 0.8 * answer["usage"]["prompt_tokens"]
    assert use["range"][0] < 40 and use["range"][1] > 2480


def test_a_whole_document_matches_as_one_and_a_short_quotation_not_at_all(served):
    server, documents = served
    words = documents["b.txt"]
    answer = chat(server, f"{words[500:560]} | {documents['a.txt']} | {words[900:1200]}?")
    whole, quoted = answer["affix"]["spans"]
    assert (whole["name"], "range" in whole, quoted["name"]) == ("a.txt", False, "b.txt")


def test_a_long_document_is_read_across_its_windows(served):
    server, documents = served
    listed = server.http.get("/v1/collections/island/documents/long.txt").json()
    assert listed["tokens"] > 2 * 2048 and listed["resident"] == ["device"]
    answer = complete(server, f"{fresh(8)} {documents['long.txt'][2000:6500]} Why?")
    [use] = answer["affix"]["spans"]
    assert use["tokens"] > 1024 and cached(answer) == use["tokens"]


def test_a_decomposed_document_matches(served):
    server, _ = served
    words = unicodedata.normalize("NFD", prose(4, 5))
    put(server, "mac", {"nfd.txt": words})
    assert sources(chat(server, f"{words[800:1500]}?")) == ["device"]


def test_only_what_is_declared_with_match_and_not_deleted_is_matched(server):
    words = prose(5, 3)
    prompt = f"See {words[100:500]}?"
    put(server, "plain", {"a": words}, match=False)
    assert sources(chat(server, prompt)) == []
    ok(server.http.patch("/v1/collections/plain", json={"match": True}))
    assert sources(chat(server, prompt)) == ["device"]
    assert generated(chat(server, prompt, anchor_ratio=1)) == generated(
        chat(server, prompt, cache=False)
    )
    ok(server.http.patch("/v1/collections/plain", json={"remove": ["a"]}))
    assert sources(chat(server, prompt)) == []


@pytest.mark.parametrize("family", ["llama", "llada"])
def test_an_excerpt_reads_its_documents_kv_and_loads_only_its_pages(family, tmp_path):
    words, model = prose(6, 4), tiny_model(family)
    prompt = f"See {words[300:500]} and {words[900:]} Why?"
    with closing(LocalStore(0, 2**26, tmp_path)) as store:
        options = {"store": store, "engine": {"always_load": True}}
        with scripted_server(model, **options) as server:
            put(server, "island", {"a": words})
            whole = complete(server, prompt)
        with scripted_server(model, **options) as server:
            put(server, "island", {"a": words}, warm=False)
            loaded, again = (complete(server, f"{prompt}{end}") for end in ("", "?"))
            request, held = server.requests[0], server.engine.resident().values()
            pages = [each for each in held if each.parent is None and each.sources]
            assert not any(each.is_span for each in held)
            ok(server.http.delete("/v1/collections/island"))
            wait_for(lambda: not any(each.sources for each in server.engine.resident().values()))

    assert (sources(loaded), sources(again)) == (["disk"] * 2, ["device"] * 2)
    assert generated(loaded) == generated(whole)
    read = sum(use["tokens"] for use in loaded["affix"]["spans"])
    assert read <= sum(page.tokens for page in pages) <= read + 5 * 16
    if family == "llama":
        dense = dense_reuse(model, request.layout, generated(loaded), causal=True).logits
        assert torch.equal(
            dense[len(request.layout) - 1 : -1].argmax(-1), torch.tensor(generated(loaded))
        )
