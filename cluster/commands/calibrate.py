"""`affix calibrate`: learns what brings reuse of some texts closer to full attention."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from affix.cluster.commands.corpus import Corpus, add_reading_options
from affix.engine.models.spec import DEFAULT_MODEL
from affix.engine.text.matching import TextIndex
from affix.engine.text.parts import Message, Part
from affix.utils.option_types import argument_type, integer, number
from affix.utils.records import read_records, read_text
from affix.utils.sizes import parse_size
from affix.utils.tables import aligned, escaped

if TYPE_CHECKING:
    from torch import Tensor

_CAUSAL_DOCUMENTS, _BIDIRECTIONAL_DOCUMENTS = 20, 3
# Less than this share of the KL is within what rounding changes.
_LEAST_GAIN = 0.02
# Luck passes this one time in twenty.
_STANDARD_ERRORS = 1.7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help="default: %(default)s")
    add("--texts", type=Path, required=True, metavar="PATH", help="as `collection sync` takes them")
    add("--output", type=Path, required=True, metavar="FILE", help="for `serve --calibration`")
    add("--requests", type=Path, metavar="FILE", help="chat requests' bodies, to learn from too")
    add("--lead-in", type=Path, metavar="FILE", help="the one that the texts will be served with")
    add("--minutes", type=number(1e-3, 1e6), default=10, metavar="N", help="default: %(default)s")
    most = "the most in a prompt (default: 20; 3 for bidirectional diffusion)"
    add("--documents", type=integer(2), metavar="N", help=most)
    add_reading_options(parser)
    add = parser.add_argument_group("engine").add_argument
    add("--revision", help="the hub's branch, tag or commit")
    add("--device", default="auto", help="auto takes a GPU where there is one")
    add("--quantization", choices=["int8", "int4"], help="round the weights as they load")
    add("--threads", type=integer(1), help="CPU threads (default: torch's)")
    add("--device-cache", type=argument_type(parse_size), metavar="SIZE", help="like 2GiB")


def run(args: argparse.Namespace) -> int:
    corpus = Corpus(args.texts, args.text_field, args.name_field, args.encoding, _say)
    texts = [entry.text for entry in corpus.read()]
    requests = _read_requests(args.requests, texts) if args.requests else []
    lead_in = read_text(args.lead_in) if args.lead_in else None
    if args.output.is_dir() or not args.output.parent.is_dir():
        raise ValueError(f"--output must be a file in a folder that exists, not {args.output}")
    progress = args.output.with_name(f"{args.output.name}.progress")

    import torch

    from affix.engine.calibration.schedule import Calibrator
    from affix.engine.models.calibration import check_calibrates
    from affix.engine.models.checkpoint import inspect_model

    check_calibrates(spec := inspect_model(args.model, args.revision, args.quantization))
    torch.set_num_threads(args.threads or torch.get_num_threads())
    names = "revision", "device", "quantization", "device_cache"
    options = {"model": args.model} | {name: getattr(args, name) for name in names}
    most = args.documents or (_BIDIRECTIONAL_DOCUMENTS if spec.bidirectional else _CAUSAL_DOCUMENTS)
    seconds = 60 * args.minutes
    calibrator = Calibrator(spec, options, texts, most, seconds, progress, requests, lead_in)
    form = "{percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s. {desc}"
    candidate = progress.with_suffix(".new")
    with tqdm(desc="Fitting", total=seconds, bar_format=form) as bar:

        def report(doing: str, used: float) -> None:
            bar.n = min(used, seconds)
            bar.set_description_str(doing)

        candidate.write_bytes(calibrator.fit(report).serialized(spec))
        rows = calibrator.check(candidate, report)

    print("KL from full attention (same top token), on answers about held-out texts:")
    figures = [
        [row.spans, sum(map(len, row.before)), *map(_cell, (row.before, row.after, row.shuffled))]
        for row in rows
    ]
    print(aligned([["Documents", "Tokens", "Before", "After", "Shuffled"], *figures], labels=0))
    gains = [gain for row in rows for gain in row.gains]
    chance = _STANDARD_ERRORS * statistics.stdev(gains) * len(gains) ** 0.5
    before = sum(float(answer[:, 0].sum()) for row in rows for answer in row.before)
    if not sum(gains) > max(chance, _LEAST_GAIN * before):
        candidate.unlink()
        _say(
            f"It gained nothing beyond chance over {len(gains)} answers, so {args.output} wasn't "
            "written. More --minutes go on from here."
        )
        return 1
    candidate.replace(args.output)
    progress.unlink()
    print(f"Wrote {args.output}. Try it on real questions with `affix eval`.")
    return 0


def _read_requests(path: Path, texts: list[str]) -> list[list[Message]]:
    """Their spans are the parts that are marked, and the texts that they hold whole."""
    index, requests = TextIndex(), []
    for text in set(texts):
        index.add(text)

    def parts(given: Any) -> Iterator[Part]:
        text, done = given["text"] + "", 0
        for start, found in [(0, text)] if given.get("span") else index.find(text, str):
            yield from (Part(text[done:start]), Part(found, span=True))
            done = start + len(found)
        yield Part(text[done:])

    def message(given: Any) -> Message:
        content = given.get("content") or ""
        listed = [{"text": content}] if isinstance(content, str) else content
        return Message(given["role"] + "", [part for each in listed for part in parts(each)])

    for place, record in read_records(path):
        try:
            requests.append([*map(message, record["messages"])])
        except (AttributeError, KeyError, TypeError) as error:
            wanted = "`messages`, each with a `role`, and `content` that is text or text parts"
            raise ValueError(f"{path}: {place}: not a chat request: give {wanted}") from error
    if not requests:
        raise ValueError(f"{path} holds no requests")
    return requests


def _cell(answers: list["Tensor"]) -> str:
    tokens = [token for answer in answers for token in answer.tolist()]
    means = map(statistics.fmean, zip(*tokens, strict=True))
    return "{:.3f} ({:.1%})".format(*means) if tokens else ""


def _say(message: str) -> None:
    print(escaped(message), file=sys.stderr)
