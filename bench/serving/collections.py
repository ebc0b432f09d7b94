"""`affix bench collections`: what syncing and matching cost, as a corpus grows."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

from affix.actors.registry.interface import Declaration
from affix.bench.common.engine_options import listed, positive
from affix.bench.common.server_process import ServerProcess
from affix.cluster.api.limits import MAX_SPANS
from affix.cluster.catalog.rows import DeclaredText, TenantRows, document_key
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.spec import DEFAULT_MODEL
from affix.engine.status import EngineInfo
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import span_id
from affix.utils.sizes import format_size
from affix.utils.tables import table

_PROMPTS = 200
_DOCUMENTS_PER_PROMPT = 6
_HEADER = "This record is the property of the Harbour Board. "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--documents", type=listed(positive), default="10000,100000", help="default: %(default)s")
    add("--words", type=positive, default=150, help="in a document (default: %(default)s)")
    add("--no-sync", action="store_true", help="start no server, and only time matching")
    add("--json", action="store_true", help="print JSON, not a table")


def run(args: argparse.Namespace) -> None:
    prompts = PromptBuilder(inspect_model(args.model))
    draw, results = random.Random(0), []
    corpora = [_texts(draw, count, args.words) for count in args.documents]
    for texts in corpora:
        results.append(_matching(texts, prompts))
    if not args.no_sync:
        with ServerProcess(args.model) as server:
            for result, texts in zip(results, corpora, strict=True):
                result |= _syncing(server.url, texts)
    print(json.dumps(results, indent=2) if args.json else table([*map(_shown, results)], ""))


def _texts(draw: random.Random, count: int, length: int) -> list[str]:
    """Words at their natural frequencies. Half of the texts open alike, as a corpus's often do."""
    words = " ".join(topics.values()).split()
    return [_HEADER * (n % 2) + " ".join(draw.choices(words, k=length)) for n in range(count)]


def _matching(texts: Sequence[str], builder: PromptBuilder) -> dict[str, float]:
    def ms_per_thousand_tokens(prompts: Sequence[str]) -> float:
        """For whole documents, and then for parts in what those leave. Tokenizing isn't counted."""
        rates, found = [], 0
        for prompt in prompts:
            matcher = DeclaredText(rows, everything=False)
            layout = builder.completion(prompt, matcher=matcher)
            started = time.perf_counter()
            list(matcher(prompt))
            layout = matcher.excerpts(builder, info, None, None, MAX_SPANS, layout)
            rates.append((time.perf_counter() - started) * 1e6 / len(layout))
            found += len({span.span_id for span in layout.shared})
        if found < _DOCUMENTS_PER_PROMPT * len(prompts):
            raise ValueError(f"{found / len(prompts)} documents were found a prompt: raise --words")
        return statistics.mean(rates)

    info = EngineInfo("", False, False, True, 0, 2**16, 16, 2**16, 0, "cpu", "")
    tracemalloc.start()
    rows = TenantRows()
    rows.add(Declaration("", "collection", "c", "", match=True))
    for number, text in enumerate(texts):
        rows.add(Declaration(*document_key("", "c", str(number)), text, (span_id(text),)))
    overhead = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    rows.documents.catch_up(builder.speller)

    draw = random.Random(1)
    retrieved = [draw.sample(texts, _DOCUMENTS_PER_PROMPT) for _ in range(_PROMPTS)]
    wholes = ["\n\n".join(some) for some in retrieved[::2]]
    parts = ["\n\n".join(text[len(text) // 3 :] for text in some) for some in retrieved[1::2]]
    return {
        "documents": len(texts),
        "text_bytes": sum(len(text.encode()) for text in texts),
        "index_bytes": overhead + rows.documents.runs.nbytes,
        "runs_index_bytes": rows.documents.runs.nbytes,
        "hit_ms_per_thousand_tokens": ms_per_thousand_tokens(wholes),
        "first_part_ms_per_thousand_tokens": ms_per_thousand_tokens(parts),
        "part_ms_per_thousand_tokens": ms_per_thousand_tokens(parts),
    }


def _syncing(url: str, texts: Sequence[str]) -> dict[str, float]:
    def seconds(*arguments: str) -> float:
        started = time.perf_counter()
        command = [sys.executable, "-m", "affix.cluster", "collection", *arguments, "--url", url]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ChildProcessError(done.stderr[-1000:])
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chunks.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        sync = ("sync", "bench", str(path), "--match", "--no-warm")
        timed = {"sync_seconds": seconds(*sync), "resync_seconds": seconds(*sync)}
        seconds("rm", "bench")
        return timed


def _shown(result: dict[str, float]) -> dict[str, object]:
    timed = {"SYNC": "sync_seconds", "AGAIN": "resync_seconds"}
    return {
        "DOCUMENTS": f"{result['documents']:,}",
        "TEXT": format_size(int(result["text_bytes"])),
        "ROWS AND INDEX": format_size(int(result["index_bytes"])),
        "HITS, PER 1,000 TOKENS": f"{result['hit_ms_per_thousand_tokens']:.2f} ms",
        "PARTS": f"{result['part_ms_per_thousand_tokens']:.2f} ms",
        "AT FIRST USE": f"{result['first_part_ms_per_thousand_tokens']:.2f} ms",
    } | {title: f"{result[key]:.1f} s" for title, key in timed.items() if key in result}
