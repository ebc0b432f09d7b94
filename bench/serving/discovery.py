"""`affix bench discovery`: how much of unprepared traffic a real server finds cached.

Only tokens are counted, so the model is a tiny one with a published tokenizer and template.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from affix.bench.common.engine_options import positive
from affix.bench.common.random_models import write_tiny_model
from affix.bench.common.server_process import ServerProcess
from affix.bench.latency.rivals import connect
from affix.bench.quality.datasets import read_documents
from affix.utils.http_client import check
from affix.utils.records import read_records
from affix.utils.tables import table

Row = dict[str, object]

_TOKENIZER = "ibm-granite/granite-3.1-1b-a400m-instruct"
_PARAGRAPHS_A_FILE = 20
_CHUNKS_A_PROMPT = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    what = "an agent's requests, a line each with `path`, `body` and `scene`; or SQuAD's paragraphs"
    add("files", nargs="+", type=Path, metavar="FILE", help=what)
    add("--tokenizer", default=_TOKENIZER, metavar="MODEL", help="default: %(default)s")
    add("--requests", type=positive, default=20, help="for each splitter (default: %(default)s)")
    add("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    records = {path: [record for _, record in read_records(path)] for path in args.files}
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder, "model"), tokenizer=args.tokenizer)
        with ServerProcess(model, discover=True) as server, connect(server.url) as http:
            for number, (path, lines) in enumerate(records.items()):
                if all("body" in line for line in lines):
                    rows = _replay(http, lines, str(number))
                else:
                    rows = _retrieve(http, path, args.requests, random.Random(args.seed))
                print(path.name, table([*rows], "It holds nothing."), "", sep="\n")


def _replay(http: httpx.Client, lines: Sequence[dict[str, Any]], salt: str) -> Iterator[Row]:
    """Each request is sent twice, under two salts, of which one opts out."""

    def counts(line: dict[str, Any]) -> list[int]:
        limit = "max_output_tokens" if line["path"].endswith("responses") else "max_tokens"
        body = line["body"] | {limit: 1, "stream": False, "stream_options": None, "model": None}
        body.pop("max_completion_tokens", None)
        (tokens, exact), (_, kept) = (
            _usage(http, line["path"], body | {"discover": on, "cache_salt": f"{salt} {on}"})
            for on in (False, True)
        )
        return [tokens, tokens - exact, tokens - kept]

    def row(name: str, tokens: int, prefix: int, ours: int) -> Row:
        shown = {"TOKENS": tokens, "A PREFIX CACHE COMPUTES": prefix, "--discover": ours}
        return {"REQUEST": name, **shown, "SHARE": f"{ours / prefix:.0%}"}

    every = [*map(counts, lines)]
    for number, (line, each) in enumerate(zip(lines, every, strict=True), start=1):
        yield row(f"{number} {line.get('scene', '')}", *each)
    yield row(f"all {len(every)} requests", *map(sum, zip(*every, strict=True)))


def _retrieve(http: httpx.Client, path: Path, requests: int, draw: random.Random) -> Iterator[Row]:
    """Only whole files are synced, and no chunk is asked for twice."""
    questions = read_documents("squad", path, 1, 0).questions
    paragraphs = [*dict.fromkeys(question.documents[0] for question in questions)]
    starts = range(0, len(paragraphs), _PARAGRAPHS_A_FILE)
    files = ["\n\n".join(paragraphs[start : start + _PARAGRAPHS_A_FILE]) for start in starts]
    documents = [{"name": f"{number}.txt", "text": text} for number, text in enumerate(files)]
    check(http.put("/v1/collections/bench", json={"documents": documents, "match": True}))
    check(http.patch("/v1/collections/bench", json={"warm": True}))
    while check(http.get("/v1/collections/bench")).json()["warming"] != "done":
        time.sleep(0.2)

    for name, split in _splitters().items():
        chunks = [chunk for text in files for chunk in split(text)]
        chunks = draw.sample(chunks, min(len(chunks), requests * _CHUNKS_A_PROMPT))
        total = cached = 0
        for start in range(0, len(chunks), _CHUNKS_A_PROMPT):
            some = chunks[start : start + _CHUNKS_A_PROMPT]
            prompt = "Context:\n" + "\n\n".join(some) + f"\n\n{draw.choice(questions).text}"
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
            answer = check(http.post("/v1/chat/completions", json=body | {"discover": False}))
            spans = answer.json()["affix"]["spans"]
            cached += sum(span["tokens"] for span in spans if span["source"] != "computed")
            counted = (http.post("/tokenize", json={"prompt": chunk}) for chunk in some)
            total += sum(check(each).json()["count"] for each in counted)
        shown = {"CHUNKS": len(chunks), "TOKENS": total, "CACHED": f"{cached / total:.1%}"}
        yield {"SPLITTER": name, **shown}


def _splitters() -> dict[str, Callable[[str], list[str]]]:
    try:
        from langchain_text_splitters import RecursiveCharacterTextSplitter
        from llama_index.core.node_parser import SentenceSplitter
    except ImportError:
        raise ValueError(
            "this needs `pip install langchain-text-splitters llama-index-core`"
        ) from None
    short = RecursiveCharacterTextSplitter(chunk_size=500, chunk_overlap=50)
    return {
        "LangChain's default": RecursiveCharacterTextSplitter().split_text,
        "LangChain, 500 characters": short.split_text,
        "LlamaIndex's default": SentenceSplitter().split_text,
    }


def _usage(http: httpx.Client, path: str, body: dict[str, Any]) -> tuple[int, int]:
    """A prompt's tokens, and how many were cached, in any dialect."""
    usage = check(http.post(path, json=body)).json()["usage"]
    if (cached := usage.get("cache_read_input_tokens")) is not None:
        return usage["input_tokens"] + cached, cached
    name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]
