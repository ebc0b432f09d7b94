"""`affix bench edits`: the first token after an agent edits its prompt, beside llama.cpp."""

import argparse
import random
import time
from contextlib import ExitStack
from pathlib import Path

from affix.bench.common import engine_options
from affix.bench.common.agent import EDITS, Transcript
from affix.bench.common.documents import Documents
from affix.bench.latency.contenders import SETTLING_SECONDS
from affix.bench.latency.rivals import complete, connect, llama_server
from affix.engine.models.spec import DEFAULT_MODEL
from affix.engine.requests.request import Request, Sampling
from affix.utils.tables import table

_FILE_TOKENS = 250


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=engine_options.positive, default=4000, help="default: %(default)s")
    add("--text", type=Path, metavar="FILE", help="what the agent has read")
    add("--llama-server", metavar="BINARY", help="time it too, on the GGUF file given as --model")
    engine_options.add_engine_options(parser, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> None:
    draw, rows = random.Random(0), list[dict[str, object]]()
    with ExitStack() as stack:
        engine = stack.enter_context(engine_options.open_engine(args, discover=True))
        engine.warm_up()
        count = 2 + args.tokens // _FILE_TOKENS
        files = Documents(engine.prompts.tokenizer, args.text, count, _FILE_TOKENS, 1).texts
        transcript, peer = Transcript.about(files, draw), None
        if args.llama_server:
            options = ["-m", args.model, "-c", str(2 * args.tokens + 2000), "--cache-reuse", "48"]
            url = stack.enter_context(llama_server(args.llama_server, options))
            peer = stack.enter_context(connect(url))

        for name, edit in {"nothing is cached": None, **EDITS}.items():
            transcript = edit(transcript, draw) if edit else transcript
            layout = engine.prompts.chat(transcript.messages("Open today's calendar."))
            time.sleep(SETTLING_SECONDS)
            started = time.perf_counter()
            report = engine.generate(Request(layout, Sampling(max_tokens=1))).report
            seconds = time.perf_counter() - started
            computed = len(layout) - (report.cached_tokens if report else 0)
            rows.append({"EDIT": name, "TOKENS": len(layout), "AFFIX COMPUTED": computed})
            rows[-1]["AFFIX"] = f"{seconds:.2f} s"
            if peer:
                timings = complete(peer, layout.tokens, n_cache_reuse=48)
                rows[-1] |= {
                    "LLAMA.CPP COMPUTED": timings["prompt_n"],
                    "LLAMA.CPP": f"{timings['prompt_ms'] / 1000:.2f} s",
                    "RATIO": f"{timings['prompt_ms'] / 1000 / seconds:.1f}",
                }
    print(table(rows, ""))
