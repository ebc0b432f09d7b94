"""`affix bench images`: the first token over cached images in a new order, and what that costs."""

import argparse
import io
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import permutations
from statistics import mean, median
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from affix.bench.common import engine_options
from affix.bench.latency.contenders import check_cached, check_model, milliseconds
from affix.bench.latency.race import settled
from affix.engine import Engine, Layout, Message, Part, Request, Reuse, Sampling
from affix.engine.text.parts import SpanEncoding
from affix.utils.images import decode_image
from affix.utils.tables import table

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_CARDS = (("FERRY", "red"), ("LIBRARY", "blue"), ("BAKERY", "green"), ("MUSEUM", "orange"))
_QUESTIONS = (
    "What time is written under {name}?",
    "What colour is the shape beside the word {name}?",
    "Which word is beside the {colour} shape?",
)
_SCORED_TOKENS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, engine_options.positive
    add("--rounds", type=positive, default=3, help="of timing (default: %(default)s)")
    add("--questions", type=positive, default=8, help="for the KL (default: %(default)s)")
    add("--json", action="store_true")
    engine_options.add_engine_options(parser, _MODEL)


def run(args: argparse.Namespace) -> None:
    draw = random.Random(0)
    files = [_card(name, colour, draw) for name, colour in _CARDS]
    orders = [*permutations(files)][1:]
    draw.shuffle(orders)
    with engine_options.open_engine(args) as engine:
        check_model(engine)
        engine.warm_up()
        started = time.perf_counter()
        engine.warm((first := _layout(engine, files, _question(0), "primed")).shared)
        seconds = {"Affix, encoding the images once": time.perf_counter() - started}
        seconds |= _race(engine, orders[: args.rounds])
        quality = _quality(engine, orders, args.questions)
        setup = engine_options.describe_engine(engine) | {"tokens": len(first)}
    ratio = seconds["transformers"] / seconds["Affix"]
    times = [{"FIRST TOKEN": name, "TIME": milliseconds(own)} for name, own in seconds.items()]
    rows = [
        {"AGAINST FULL ATTENTION": name, "KL": f"{own['kl']:.3f}", "TOP-1": f"{own['top1']:.0%}"}
        for name, own in quality.items()
    ]
    text = f"{table(times, '')}\nAffix is {ratio:.0f} times sooner.\n\n{table(rows, '')}"
    figures = {"seconds": seconds, "ratio": ratio, "quality": quality}
    engine_options.print_results(args, setup, figures, text)


def _card(name: str, colour: str, draw: random.Random) -> bytes:
    """A notice in a screenshot's shape: a word, a time and a coloured shape."""
    card, font = Image.new("RGB", (1024, 768), "white"), ImageFont.load_default(110)
    pen, top = ImageDraw.Draw(card), draw.randrange(100, 300)
    draw.choice((pen.ellipse, pen.rectangle))((60, top, 360, top + 300), colour)
    time_of_day = f"{draw.randrange(6, 22)}:{draw.randrange(10, 60)}"
    pen.text((430, top), f"{name}\n{time_of_day}", "black", font, spacing=40)
    card.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _question(number: int) -> str:
    name, colour = _CARDS[number % len(_CARDS)]
    return _QUESTIONS[number % len(_QUESTIONS)].format(name=name, colour=colour)


def _layout(
    engine: Engine, files: Sequence[bytes], question: str, encoding: SpanEncoding | None
) -> Layout:
    """Without an `encoding`, the images aren't spans."""
    parts = [*(engine.prompts.image(file, span=bool(encoding)) for file in files), Part(question)]
    return engine.prompts.chat([Message("user", parts)], span_encoding=encoding)


def _race(engine: Engine, orders: Sequence[Sequence[bytes]]) -> dict[str, float]:
    """Each side starts from the files, and computes in the same type."""
    folder, device = engine.spec.folder, engine.info.device
    processor: Any = AutoProcessor.from_pretrained(folder)  # type: ignore[no-untyped-call]
    model: Any = AutoModelForImageTextToText.from_pretrained(folder, dtype=engine.info.dtype)
    model, samples = model.to(device), defaultdict[str, list[float]](list)
    for number, files in enumerate(orders):
        question = _question(number)

        def theirs(files: Sequence[bytes] = files, question: str = question) -> int:
            content = [*[{"type": "image"}] * len(files), {"type": "text", "text": question}]
            turns = [{"role": "user", "content": content}]
            text = processor.apply_chat_template(turns, add_generation_prompt=True)
            pictures = [[*map(decode_image, files)]]
            inputs = processor(
                text=text, images=pictures, add_special_tokens=False, return_tensors="pt"
            )
            return len(model.generate(**inputs.to(device), max_new_tokens=1)[0].tolist()) - 1

        started = settled(time.perf_counter)
        tokens = theirs()
        samples["transformers"].append(time.perf_counter() - started)
        cases: dict[str, SpanEncoding | None] = {"Affix": "primed", "Affix, exact": None}
        for name, encoding in cases.items():
            started = settled(time.perf_counter)
            layout = _layout(engine, files, question, encoding)
            report = engine.generate(
                Request(layout, Sampling(max_tokens=1), Reuse(cache=bool(encoding)))
            ).report
            samples[name].append(time.perf_counter() - started)
            assert report and len(layout) == tokens
            check_cached(report.cached_tokens - report.prefix_tokens, sum(map(len, layout.shared)))
    return {name: median(own) for name, own in samples.items()}


def _quality(
    engine: Engine, orders: Sequence[Sequence[bytes]], questions: int
) -> dict[str, dict[str, float]]:
    """Along full attention's greedy answers. Each order serves four questions."""
    found = defaultdict[str, list[tuple[float, float]]](list)
    for number in range(questions):
        files, shuffled = orders[number // 4 % len(orders)], orders[(number // 4 + 1) % len(orders)]
        question = _question(number)
        exact = Request(_layout(engine, files, question, None), Sampling(max_tokens=_SCORED_TOKENS))
        answer = engine.generate(exact).tokens
        expected = engine.logits(exact, answer).log_softmax(-1)
        spans = _layout(engine, files, question, "primed")
        for name, request in {
            "spans": Request(spans),
            "spans, anchor_ratio 0.2": Request(spans, reuse=Reuse(anchor_ratio=0.2)),
            "spans, span_encoding head": Request(_layout(engine, files, question, "head")),
            "full attention, shuffled": Request(_layout(engine, shuffled, question, None)),
        }.items():
            actual = engine.logits(request, answer).log_softmax(-1)
            kl = torch.kl_div(actual, expected, 0, log_target=True).sum(-1).mean()
            same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
            found[name].append((float(kl), float(same)))
    return {
        name: dict(zip(("kl", "top1"), map(mean, zip(*own, strict=True)), strict=True))
        for name, own in found.items()
    }
