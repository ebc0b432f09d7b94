"""`affix bench discovery`: how much of plain requests' documents discovery covers, and its cost."""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

from affix.bench.quality.datasets import read_documents
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.spec import DEFAULT_MODEL
from affix.engine.requests.layout import Layout, Shared
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.discovery import SpanFinder
from affix.engine.text.parts import Message
from affix.utils.tables import table

_PAGE = 16


@dataclass(frozen=True, slots=True)
class AskedDocument:
    text: str
    questions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class DiscoveryResult:
    document_tokens: int
    """The mean length of a document."""
    coverage: float
    """The share of document tokens that lie in spans, after the warm-up."""
    exact_prefix: float
    """The share that the prefix cache serves, and that discovery therefore leaves alone."""
    spans: int
    ms_per_thousand_tokens: float
    """The mean over all requests, the warm-up included."""
    p99_ms_per_thousand_tokens: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="an XQuAD or SQuAD file")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="only its tokenizer is loaded")
    for name, default, summary in (
        ("documents", 20, "how many there are"),
        ("per-request", 3, "how many a request holds, in random order"),
        ("warm-up", 60, "requests before coverage is counted"),
        ("requests", 500, "requests after those"),
        ("seed", 0, "of the requests"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{summary} ({default})")
    parser.add_argument(
        "--paragraphs", type=int, nargs="+", default=[1, 5], help="document lengths to try (1 5)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def run(args: argparse.Namespace) -> None:
    if min(args.per_request, args.requests, *args.paragraphs) < 1 or args.warm_up < 0:
        raise ValueError("--per-request, --requests and --paragraphs must be positive")
    if args.per_request > args.documents:
        raise ValueError("--per-request can't exceed --documents")
    libraries = [read_library(args.data, args.documents, count) for count in args.paragraphs]
    builder = PromptBuilder(inspect_model(args.model))
    results = [
        measure(builder, library, args.per_request, args.warm_up, args.requests, args.seed)
        for library in libraries
    ]
    if args.json:
        print(json.dumps([asdict(result) for result in results], indent=2))
        return
    rows = [
        {
            "DOCUMENT TOKENS": result.document_tokens,
            "IN SPANS": f"{result.coverage:.1%}",
            "IN THE EXACT PREFIX": f"{result.exact_prefix:.1%}",
            "SPANS": result.spans,
            "MS PER 1,000 TOKENS": f"{result.ms_per_thousand_tokens:.2f}",
            "P99": f"{result.p99_ms_per_thousand_tokens:.2f}",
        }
        for result in results
    ]
    print(table(rows, ""))


def read_library(path: Path, documents: int, paragraphs: int) -> list[AskedDocument]:
    """The file's first paragraphs, so many to a document, with the questions about them."""
    asked: dict[str, list[str]] = {}
    for question in read_documents("squad", path, 1, seed=0).questions:
        asked.setdefault(question.documents[0], []).append(question.text)
    if len(asked) < documents * paragraphs:
        raise ValueError(f"{path} has {len(asked)} paragraphs, not {documents * paragraphs}")
    texts = list(asked)
    groups = (texts[index * paragraphs :][:paragraphs] for index in range(documents))
    return [
        AskedDocument(
            "\n".join(group), tuple(question for text in group for question in asked[text])
        )
        for group in groups
    ]


def measure(
    builder: PromptBuilder,
    library: Sequence[AskedDocument],
    per_request: int,
    warm_up: int,
    requests: int,
    seed: int,
) -> DiscoveryResult:
    finder, draw = SpanFinder(builder), random.Random(seed)
    prefixes, served = _PrefixCache(), Counter[str]()
    seconds, lengths = [], []
    for index in range(warm_up + requests):
        chosen = draw.sample(library, per_request)
        question = draw.choice(draw.choice(chosen).questions)
        content = "\n\n".join([*(document.text for document in chosen), question])
        layout = builder.chat([Message("user", content)])
        known = prefixes.longest(layout)
        start = time.perf_counter()
        layout = finder.rewrite(layout, "", known)
        seconds.append(time.perf_counter() - start)
        lengths.append(len(layout))
        if not builder.spec.diffusion:
            prefixes.add(layout)
        if index >= warm_up:
            served.update(_document_tokens(builder, layout, known, chosen))
    rates = sorted(1e6 * spent / length for spent, length in zip(seconds, lengths, strict=True))
    return DiscoveryResult(
        round(statistics.mean(len(builder.tokenizer.encode(d.text)) for d in library)),
        served["span"] / served.total(),
        served["prefix"] / served.total(),
        len(finder.spans()),
        1e6 * sum(seconds) / sum(lengths),
        rates[int(0.99 * len(rates))],
    )


class _PrefixCache:
    """Stands for a replica that evicts nothing: the whole pages before each first span."""

    def __init__(self) -> None:
        self._pages: dict[tuple[int, tuple[int, ...]], int] = {}

    def longest(self, layout: Layout) -> int:
        parent = tokens = 0
        for page in self._pages_of(layout):
            if not (parent := self._pages.get((parent, page), 0)):
                break
            tokens += len(page)
        return tokens

    def add(self, layout: Layout) -> None:
        parent = 0
        for page in self._pages_of(layout):
            parent = self._pages.setdefault((parent, page), len(self._pages) + 1)

    def _pages_of(self, layout: Layout) -> Iterator[tuple[int, ...]]:
        tokens = () if isinstance(layout.prompt[0], Shared) else layout.prompt[0].tokens
        return (tokens[end - _PAGE : end] for end in range(_PAGE, len(tokens) + 1, _PAGE))


def _document_tokens(
    builder: PromptBuilder, layout: Layout, known: int, documents: Sequence[AskedDocument]
) -> Iterator[str]:
    """What serves each token that starts inside a document."""
    tokenizer = builder.tokenizer
    spelled = [tokenizer.token_bytes(token) for token in layout.tokens]
    sources = [
        "span" if isinstance(segment, Shared) else "computed"
        for segment in layout.segments
        for _ in segment.tokens
    ]
    sources[:known] = ["prefix"] * known
    prompt = b"".join(spelled)
    inside = bytearray(len(prompt) + 1)
    for document in documents:
        text = tokenizer.decode(tokenizer.encode(document.text.strip())).encode()
        start = prompt.index(text)
        inside[start : start + len(text)] = b"\1" * len(text)
    offsets = accumulate(map(len, spelled), initial=0)
    return (source for source, offset in zip(sources, offsets, strict=False) if inside[offset])
