"""`affix bench speed` on a GGUF file: Affix and its rivals take turns at each case."""

import argparse
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from tqdm import tqdm

from affix.bench.common.documents import Documents
from affix.bench.common.machine import Limits
from affix.bench.latency import contenders
from affix.bench.latency.rivals import SETTINGS, LlamaCpp, OpenVino, Rival, llama_server
from affix.bench.latency.served import SETTLING_SECONDS, connect
from affix.bench.latency.ttft import milliseconds
from affix.engine.engine import Engine
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.requests.layout import Layout
from affix.engine.requests.request import Request, Sampling

Seconds = dict[str, dict[str, float]]
"""By case, then by contender."""

_OURS, _LIMIT = "Affix", "Limit"
_COLD, _FIRST, _NEXT = "Cold prefill", "First token", "Next token"
_WARM_TURNS = 5
_BATCH_ANSWER_TOKENS = 64


def race(args: argparse.Namespace, engine: Engine, documents: Documents, limits: Limits) -> Seconds:
    """Medians. Rivals keep the documents' order, and so hit an exact prefix, but in the batch."""

    def layout(reorder: bool = False) -> Layout:
        return engine.prompts.completion(documents.prompt(reorder))

    samples: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )

    def note(case: str, name: str, measure: Callable[[], float]) -> None:
        time.sleep(SETTLING_SECONDS)
        samples[case][name].append(measure())

    cached, new, decoded = (
        documents.cached_tokens,
        documents.question_tokens,
        contenders.DECODED_TOKENS,
    )
    engine.warm(layout().shared)
    with _rivals(args, fetch_weights(engine.spec)[0], cached + new) as rivals:
        for rival in rivals.values():
            rival.run(layout().tokens[-new:], 2)
        for _ in tqdm(range(args.rounds), "rounds", leave=False, disable=None):
            # A first token that no earlier round had keeps it cold, and the rivals keep the rest.
            opening = [len(samples[_COLD][_OURS])]

            def tokens(opening: list[int] = opening) -> list[int]:
                return opening + layout().tokens[1:]

            note(_COLD, _OURS, lambda: contenders.first_token(engine, layout(), cached=0))
            for name, rival in rivals.items():
                note(_COLD, name, lambda rival=rival: rival.run(tokens(), 1).first_token)  # type: ignore[misc]
            for _ in range(_WARM_TURNS):
                note(_FIRST, _OURS, lambda: contenders.cached_first_token(engine, documents, False))
                note(_NEXT, _OURS, lambda: contenders.decode(engine, [layout()]).next_token)
                for name, rival in rivals.items():
                    time.sleep(SETTLING_SECONDS)
                    first, following, _ = rival.run(tokens(), decoded + 1)
                    samples[_FIRST][name].append(first)
                    samples[_NEXT][name].append(following)
        seconds = {
            case: {name: median(own) for name, own in by.items()} for case, by in samples.items()
        }
        seconds[_COLD][_LIMIT] = limits.seconds(0, cached + new)
        seconds[_FIRST][_LIMIT] = limits.seconds(cached, new)
        seconds[_NEXT][_LIMIT] = limits.seconds(cached + new, 1)
        if args.batch > 1:
            # It is nearly all prefill for a rival, which takes long: only the leader in that runs.
            leaders = sorted(rivals, key=seconds[_COLD].__getitem__)[:1]
            layouts = [layout(reorder=True) for _ in range(args.batch)]
            seconds[f"{args.batch} reordered requests, a token"] = _batch(
                engine, layouts, {name: rivals[name] for name in leaders}
            )
    return seconds


def table(seconds: Seconds) -> list[list[str]]:
    rivals = [name for name in seconds[_COLD] if name not in (_OURS, _LIMIT)]
    lines = [["Case", _OURS, _LIMIT, *rivals]]
    for case, own in seconds.items():
        theirs = [
            f"{milliseconds(own[name])} ({own[name] / own[_OURS]:.2f}x)" if name in own else "-"
            for name in rivals
        ]
        lines.append([case, milliseconds(own[_OURS]), milliseconds(own.get(_LIMIT)), *theirs])
    return lines


def _batch(engine: Engine, layouts: list[Layout], rivals: Mapping[str, Rival]) -> dict[str, float]:
    """From sending them all to the last token, divided by the tokens generated."""
    sampling = Sampling(max_tokens=_BATCH_ANSWER_TOKENS, ignore_eos=True)
    started = time.perf_counter()
    engine.generate_all([Request(layout, sampling) for layout in layouts])
    whole = {_OURS: time.perf_counter() - started}
    for name, rival in rivals.items():
        whole[name] = rival.run_all([layout.tokens for layout in layouts], _BATCH_ANSWER_TOKENS)
    return {name: taken / len(layouts) / _BATCH_ANSWER_TOKENS for name, taken in whole.items()}


@contextmanager
def _rivals(args: argparse.Namespace, file: Path, prompt_tokens: int) -> Iterator[dict[str, Rival]]:
    rivals: dict[str, Rival] = {"OpenVINO": OpenVino(file)} if args.openvino else {}
    with ExitStack() as running:
        urls = {"llama.cpp": args.llama_url} if args.llama_url else {}
        for settings in (args.llama_settings or SETTINGS) if args.llama_server else ():
            context = prompt_tokens + 2 * _BATCH_ANSWER_TOKENS
            options = ["-m", str(file), "-c", str(context), *shlex.split(settings)]
            server = llama_server(args.llama_server, options)
            urls[f"llama.cpp {settings}"] = running.enter_context(server)
        yield rivals | {
            name: LlamaCpp(running.enter_context(connect(url))) for name, url in urls.items()
        }
