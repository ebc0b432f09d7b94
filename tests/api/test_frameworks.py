"""LangChain and LlamaIndex, with their own splitters and templates, over a synced collection."""

import json
from pathlib import Path

import pytest

from affix.cluster.cli import main
from affix.engine.models.spec import DEFAULT_MODEL
from support.local_server import MODEL_NAME, local_server

pytestmark = pytest.mark.slow

ISLAND = Path(__file__).parents[2] / "examples/data/island"
QUESTION = "When was the lighthouse built?"


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def server():
    with local_server(DEFAULT_MODEL, engine={"device_cache": 256 << 20}) as running:
        yield running


def sync(server, source):
    arguments = ["collection", "sync", "island", str(source), "--match", "--warm"]
    assert main([*arguments, "--url", server.url]) == 0


def share_cached(server, retrieved):
    """Of the retrieved texts' tokens, in the one request that the server has had."""
    [tenant] = server.http.get("/v1/cluster").json()["tenants"]
    tokens = sum(len(server.engine.prompts.tokenizer.encode(text)) for text in retrieved)
    print(f"{tenant['span_hit_tokens']} of {tokens} document tokens were cached")
    return tenant["span_hit_tokens"] / tokens


def test_langchain_over_its_own_chunks(server, tmp_path):
    from langchain_classic.chains import RetrievalQA
    from langchain_core.embeddings import DeterministicFakeEmbedding
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    splitter = RecursiveCharacterTextSplitter(chunk_size=300, chunk_overlap=100)
    chunks = splitter.create_documents([path.read_text() for path in sorted(ISLAND.iterdir())])
    (path := tmp_path / "chunks.jsonl").write_text("\n".join(c.model_dump_json() for c in chunks))
    sync(server, path)

    store = InMemoryVectorStore.from_documents(chunks, DeterministicFakeEmbedding(size=8))
    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model=MODEL_NAME, max_tokens=8)
    chain = RetrievalQA.from_chain_type(
        model, retriever=store.as_retriever(), return_source_documents=True
    )
    retrieved = [each.page_content for each in chain.invoke(QUESTION)["source_documents"]]
    assert len(retrieved) == 4 and share_cached(server, retrieved) >= 0.9


@pytest.mark.parametrize("chunk_size", [None, 80])
def test_llamaindex_over_whole_files_or_its_own_chunks(server, tmp_path, chunk_size):
    from llama_index.core import MockEmbedding, SimpleDirectoryReader, VectorStoreIndex
    from llama_index.core.node_parser import TokenTextSplitter
    from llama_index.llms.openai_like import OpenAILike

    splitter = TokenTextSplitter(chunk_size=chunk_size or 1024, chunk_overlap=10)
    nodes = splitter.get_nodes_from_documents(SimpleDirectoryReader(ISLAND).load_data())
    (path := tmp_path / "chunks.jsonl").write_text(
        "\n".join(json.dumps({"text": node.text}) for node in nodes)
    )
    sync(server, path if chunk_size else ISLAND)

    model = OpenAILike(api_base=f"{server.url}/v1", api_key="none", model=MODEL_NAME, max_tokens=8)
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(embed_dim=8))
    retrieved = [each.text for each in index.as_query_engine(model).query(QUESTION).source_nodes]
    assert len(retrieved) == 2 and share_cached(server, retrieved) >= 0.9
