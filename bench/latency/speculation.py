"""What drafts gain on four kinds of answer, and what they cost where nothing can be copied."""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from affix.bench.common import engine_options
from affix.bench.common.documents import real_tokens
from affix.bench.common.engine_options import describe_engine, open_engine, positive, print_results
from affix.bench.latency.contenders import check_model, milliseconds
from affix.engine import Engine, Layout, Message, Part, Request, Sampling
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.tables import aligned

# True opens the answer with the document's first words, or a small model wanders off the task.
_TASKS = {
    "Copying": ("Repeat the last document word for word.", True),
    "Editing": ("Repeat the last document, but avoid the word 'the'.", True),
    "Summarising": ("Summarise the last document in one paragraph.", False),
    "Free text": ("Ignore the documents. Write a short story about a lighthouse keeper.", False),
}
_OPENING_WORDS = 3
# A small model would copy without editing, so the word is forbidden too.
_FORBIDDEN = {"Editing": " the"}


class TimedAnswer(NamedTuple):
    """Of the steps after the first token."""

    seconds: float
    tokens: int
    drafted: int
    accepted: int
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_engine_options(parser, DEFAULT_MODEL)
    add = parser.add_argument
    add("--speculative-tokens", type=positive, default=8, help="default: %(default)s")
    add("--text", type=Path, help="a text file (default: Python's language reference)")
    add("--spans", type=positive, default=4, help="default: %(default)s")
    add("--span-tokens", type=positive, default=256, help="default: %(default)s")
    add("--max-tokens", type=positive, default=128, help="default: %(default)s")
    add("--json", action="store_true", help="print JSON, with the answers")


def run(args: argparse.Namespace) -> None:
    with (
        open_engine(args) as plain,
        open_engine(args, speculative_tokens=args.speculative_tokens) as drafting,
    ):
        check_model(plain)
        size, tokenizer = args.span_tokens, plain.prompts.tokenizer
        tokens = real_tokens(tokenizer, args.text, args.spans * size)
        documents = [tokenizer.decode(tokens[at : at + size]) for at in range(0, len(tokens), size)]
        runs: dict[str, list[list[TimedAnswer]]] = {task: [] for task in _TASKS}
        # Each document has a turn at being the last.
        for turn in tqdm(range(args.spans), "documents", leave=False, disable=None):
            for task in _TASKS:
                layout = _layout(plain, documents[turn + 1 :] + documents[: turn + 1], task)
                bias = dict.fromkeys(tokenizer.encode(_FORBIDDEN.get(task, "")), -100.0)
                request = Request(layout, Sampling(max_tokens=args.max_tokens, logit_bias=bias))
                runs[task].append(_in_turns([plain, drafting], request))
        setup = describe_engine(plain) | {"cached_tokens": len(tokens)}
    cases = {task: [[r._asdict() for r in pair] for pair in own] for task, own in runs.items()}
    heading = ["Answer", "Tokens", "A token, without", "With drafts", "Gain", "Drafted", "Accepted"]
    table = aligned([heading, *(_row(task, pairs) for task, pairs in runs.items())])
    print_results(args, setup, {"without_and_with": cases}, table)


def _layout(engine: Engine, documents: list[str], task: str) -> Layout:
    instruction, opened = _TASKS[task]
    parts = [
        part
        for number, text in enumerate(documents, 1)
        for part in (Part(f"Document {number}:\n"), Part(text, span=True), Part("\n\n"))
    ]
    messages = [Message("user", [*parts, Part(instruction)])]
    if opened:
        messages.append(Message("assistant", " ".join(documents[-1].split()[:_OPENING_WORDS])))
    return engine.prompts.chat(messages, continue_final_message=opened)


def _in_turns(engines: list[Engine], request: Request) -> list[TimedAnswer]:
    """Whichever has fewer tokens steps next, so that a machine's slow spells fall on both."""
    runs = [TimedAnswer(0.0, 0, 0, 0, "") for _ in engines]
    for index, engine in enumerate(engines):
        engine.add(request)
        while not (outputs := engine.step()):
            pass
        runs[index] = runs[index]._replace(text=outputs[0].text)
    while busy := [index for index, engine in enumerate(engines) if engine.busy]:
        index = min(busy, key=lambda index: runs[index].tokens)
        started = time.perf_counter()
        [output] = engines[index].step()
        if output.error:
            raise output.error
        so_far, drafts = runs[index], output.drafts
        runs[index] = TimedAnswer(
            so_far.seconds + time.perf_counter() - started,
            so_far.tokens + len(output.tokens),
            so_far.drafted + drafts.accepted + drafts.rejected,
            so_far.accepted + drafts.accepted,
            so_far.text + output.text,
        )
    return runs


def _row(task: str, pairs: list[list[TimedAnswer]]) -> list[str]:
    plain, drafting = zip(*pairs, strict=True)
    if not (tokens := sum(run.tokens for run in drafting)) or not any(run.tokens for run in plain):
        return [task, "0", *["-"] * 5]
    before, after = (
        sum(run.seconds for run in runs) / sum(run.tokens for run in runs)
        for runs in (plain, drafting)
    )
    counts = sum(run.drafted for run in drafting), sum(run.accepted for run in drafting)
    times = milliseconds(before), milliseconds(after), f"{before / after:.2f}x"
    return [task, str(tokens), *times, *map(str, counts)]
