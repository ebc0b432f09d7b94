"""From a folder to answers against Affix alone. No prompt marks a span, yet chunks are cached."""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import API_KEY, DATA, URL, show
from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter
from openai import OpenAI
from pydantic import SecretStr

QUESTIONS = ["When does the last ferry leave?", "How many steps does the lighthouse have?"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA / "island", help="UTF-8 text")
    parser.add_argument("--ask", action="append", metavar="QUESTION", help="may be repeated")
    args = parser.parse_args()
    client, key = OpenAI(base_url=f"{URL}/v1", api_key=API_KEY), SecretStr(API_KEY)
    listed = client.models.list().data
    models = {getattr(model, "task", "chat"): model.id for model in reversed(listed)}
    if not models.keys() >= {"embedding", "rerank"}:
        sys.exit("Start `affix serve` with --embedding-model and --rerank-model.")

    sync = ["collection", "sync", "rag-example", str(args.folder), "--match", "--warm"]
    subprocess.run([sys.executable, "-m", "affix.cluster", *sync], check=True)

    files = sorted(file for file in args.folder.rglob("[!.]*") if file.is_file())
    splitter = RecursiveCharacterTextSplitter(chunk_size=600, chunk_overlap=100)
    chunks = splitter.create_documents([file.read_text("utf-8-sig") for file in files])
    embeddings = OpenAIEmbeddings(
        base_url=f"{URL}/v1",
        api_key=key,
        model=models["embedding"],
        check_embedding_ctx_length=False,
    )
    retriever = ContextualCompressionRetriever(
        base_retriever=InMemoryVectorStore.from_documents(chunks, embeddings).as_retriever(),
        base_compressor=CohereRerank(
            base_url=URL, cohere_api_key=key, model=models["rerank"], top_n=2
        ),
    )

    def ask(question: str) -> dict[str, Any]:
        context = "\n\n".join(chunk.page_content for chunk in retriever.invoke(question))
        prompt = f"{context}\n\nAnswer in one sentence. {question}"
        return client.chat.completions.create(
            model=models["chat"],
            messages=[{"role": "user", "content": prompt}],
            max_tokens=32,
            temperature=0,
        ).model_dump()

    for question in args.ask or QUESTIONS:
        show(question, ask, question)


if __name__ == "__main__":
    main()
