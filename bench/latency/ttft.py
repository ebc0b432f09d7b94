"""First token, decoding and memory over cached spans, beside transformers and no reuse."""

import argparse
import os
from pathlib import Path

import torch

from affix.bench.common import engine_options
from affix.bench.common.documents import Documents
from affix.bench.common.engine_options import describe_engine, open_engine, positive, print_results
from affix.bench.common.machine import hardware_name
from affix.bench.latency.contenders import DECODED_TOKENS, InProcess, Served, Transformers, race
from affix.engine.engine import Engine
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.tables import aligned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_engine_options(parser, DEFAULT_MODEL)
    add = parser.add_argument
    add("--text", type=Path, help="a text file (default: Python's language reference)")
    add("--spans", type=positive, default=4, help="default: %(default)s")
    add("--span-tokens", type=positive, default=1024, help="default: %(default)s")
    add("--question-tokens", type=positive, default=32, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="concurrent requests (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="of full prefills (default: %(default)s)")
    add("--json", action="store_true", help="print JSON")
    http = parser.add_argument_group("through HTTP")
    where = http.add_mutually_exclusive_group()
    where.add_argument("--url", help="a server of the same model (default: start `affix serve`)")
    where.add_argument("--no-http", action="store_true", help="in process only, without Ray")
    http.add_argument("--api-key", default=os.environ.get("AFFIX_API_KEY"), help="for --url")


def run(args: argparse.Namespace) -> None:
    with open_engine(args) as engine:
        documents = open_documents(args, engine)
        baseline = Transformers(engine, [engine.info.dtype])
        results = race(engine, baseline, documents, args.rounds, args.batch)
        served = through_http(args, engine, documents)
        setup = describe_run(engine, documents)
    seconds = {
        "encoding": results.encoding,
        "first_token": results.cached_first_token,
        "first_token_through_http": served and served.first_token,
        "http_overhead": served and served.overhead,
        "first_token_uncached": results.uncached.first_token,
        "first_token_transformers": results.transformers.first_token,
        "next_token": results.alone.next_token,
        "next_token_transformers": results.transformers.next_token,
    }
    pages = {"shared": results.batched.pages, "unshared": args.batch * results.uncached.pages}
    figures = {"batch": args.batch, "seconds": seconds, "pages": pages}
    print_results(args, setup, figures, aligned(_table(results, served, args.batch)))


def open_documents(args: argparse.Namespace, engine: Engine) -> Documents:
    check_model(engine)
    needed = args.spans * args.span_tokens + args.question_tokens + DECODED_TOKENS + args.batch
    if needed > engine.info.max_model_len:
        limit = engine.info.max_model_len
        raise ValueError(f"this run needs {needed} positions, and the model has {limit}")
    sizes = args.spans, args.span_tokens, args.question_tokens
    return Documents(engine.prompts.tokenizer, args.text, *sizes)


def check_model(engine: Engine) -> None:
    info = engine.info
    if info.diffusion or info.absolute_positions or not info.movable_spans:
        raise ValueError("this benchmark needs a causal model whose spans can move")


def through_http(args: argparse.Namespace, engine: Engine, documents: Documents) -> Served | None:
    if args.no_http:
        return None
    from affix.bench.latency.served import served_first_token

    return served_first_token(args, engine, documents)


def describe_run(engine: Engine, documents: Documents) -> dict[str, object]:
    return {
        **describe_engine(engine),
        "hardware": hardware_name(torch.device(engine.info.device)),
        "cached_tokens": documents.cached_tokens,
        "new_tokens": documents.question_tokens,
    }


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1000 * seconds:,.{1 if seconds < 0.1 else 0}f} ms"


def _table(results: InProcess, served: Served | None, batch: int) -> list[list[str]]:
    def row(case: str, ours: float, theirs: float) -> list[str]:
        return [case, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.1f}x"]

    prefill, next_token, _ = results.transformers
    shared, unshared = results.batched.pages, batch * results.uncached.pages
    first, uncached = results.cached_first_token, results.uncached.first_token
    pages = f"Pages of {batch} requests, against {batch} x one with cache: false"
    lines = [
        ["Case", "Affix", "Baseline", "Gain"],
        row("First token in process, against transformers", first, prefill),
        served and row("First token through HTTP, against transformers", served[0], prefill),
        row("First token, against cache: false", first, uncached),
        row("cache: false, against transformers", uncached, prefill),
        row("Next token, against transformers", results.alone.next_token, next_token),
        [pages, str(shared), str(unshared), f"{1 - shared / unshared:.1%} fewer"],
        served and ["What HTTP adds", milliseconds(served.overhead), "", ""],
        ["Encoding the spans, once", milliseconds(results.encoding), "", ""],
    ]
    return [line for line in lines if line]
