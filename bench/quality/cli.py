"""`affix eval`: compares ways of reusing spans with full attention, on a data set's questions."""

import argparse
import json
import sys
from collections import defaultdict
from dataclasses import asdict, replace
from itertools import groupby, product
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from tqdm import tqdm

from affix.bench.common import engine_options
from affix.bench.common.engine_options import listed, positive
from affix.bench.quality import datasets
from affix.bench.quality.datasets import Question, Task
from affix.bench.quality.settings import ALONE, REWORDED, Comparisons, Setting, sweep
from affix.bench.quality.summary import SettingSummary, summarize, table
from affix.engine.errors import RequestError
from affix.engine.models.spec import DEFAULT_MODEL
from affix.engine.requests.request import AnchorSelector
from affix.engine.text.parts import SpanEncoding
from affix.utils.option_types import integer, number, one_of
from affix.utils.tables import aligned

if TYPE_CHECKING:
    from affix.bench.quality.evaluator import Evaluation, Evaluator

_FEW_SHOT_LAYOUTS = ("prefix", "infix", "suffix")
_USUAL_DOCUMENT_LAYOUTS = ("packed", "alone", "schema", "scaffold")
_DOCUMENT_LAYOUTS = (*_USUAL_DOCUMENT_LAYOUTS, "head", "corpus", *REWORDED)
_SWEPT_LAYOUTS = ("packed", "corpus")
_SCORE_NAMES = {"choice": "Accuracy", "number": "Accuracy", "tests": "Accuracy"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    whole_number = integer(0)
    add = parser.add_argument
    add("task", choices=(*datasets.FEW_SHOT_TASKS, *datasets.DOCUMENT_TASKS, "edits"))
    add("file", type=Path, help="JSON, JSON Lines, Parquet or bAbI; for code, Python files")
    add("--output", type=Path, metavar="DIR", help="results and progress (default: eval-TASK)")
    add("--limit", type=positive, metavar="N", help="ask a seeded sample of N questions")
    add("--half", type=int, choices=[1, 2], help="use only the first or second half of the file")
    add("--seed", type=whole_number, default=0)
    add("--max-tokens", type=positive, metavar="N", help="answer length (default: the task's)")
    add("--no-generate", action="store_true", help="only compare distributions, which is quicker")
    add("--timed", type=whole_number, default=5, metavar="N", help="time N questions (default: 5)")

    add = parser.add_argument_group("what to compare, between commas").add_argument
    layouts = _FEW_SHOT_LAYOUTS + _DOCUMENT_LAYOUTS
    add(
        "--layouts", type=listed(one_of(*layouts)), help=f"{','.join(layouts)} (default: the usual)"
    )
    ratios, selectors = "0,0.1,0.2,0.3,0.5,1", get_args(AnchorSelector)
    add("--ratios", type=listed(number(0, 1)), default=ratios, help="default: %(default)s")
    every = ",".join(selectors)
    add("--selectors", type=listed(one_of(*selectors)), default=every, help="default: %(default)s")
    add("--depths", type=listed(number(0.1, 1)), default="1", help="anchor_depth (default: 1)")
    add("--anchors-only", action="store_true", help="also hide the span tokens that aren't anchors")
    add("--calibration", type=Path, metavar="FILE", help="try each setting with it, too")
    add("--span-encoding", choices=get_args(SpanEncoding), help="default: the model's")

    add = parser.add_argument_group("gsm8k, mbpp and qa1").add_argument
    add("--shots", type=positive, default=2, metavar="K", help="examples in the span (default: 2)")
    add("--shots-file", type=Path, metavar="FILE", help="where they come from (default: FILE)")
    add("--against-alone", action="store_true", help="take shots encoded alone as the baseline")
    add("--run-generated-code", action="store_true", help="score mbpp by running the model's code")

    add = parser.add_argument_group("xquad, squad, hotpotqa, longbench, code and json").add_argument
    add("--documents", type=positive, metavar="N", help="spans a question (default: its own, or 4)")
    per_set = "ask N questions of each set of documents, whose full attention is computed once"
    add("--questions-per-set", type=positive, metavar="N", help=per_set)
    add("--system", metavar="TEXT", help="a system message, which the spans' head then lacks")
    add("--gap", type=whole_number, default=400, help="positions between modules (default: 400)")

    add = parser.add_argument_group("edits, which takes a file in SQuAD's format").add_argument
    add("--conversations", type=positive, default=2, metavar="N", help="default: %(default)s")
    add("--in-a-row", type=whole_number, default=50, metavar="N", help="edits (default: 50)")
    engine_options.add_engine_options(parser, DEFAULT_MODEL)


def run(args: argparse.Namespace) -> None:
    if args.task == "edits":
        return _run_edits(args)
    task = datasets.sample(_read_task(args), args.limit, args.seed)
    apt = _FEW_SHOT_LAYOUTS if task.shots else _DOCUMENT_LAYOUTS
    if wrong := set(args.layouts or ()) - set(apt):
        raise ValueError(f"{args.task} has no layout {min(wrong)}; it has {', '.join(apt)}")
    if args.task == "mbpp" and not args.run_generated_code:
        print("Without --run-generated-code, answers are not scored.", file=sys.stderr)
    output = args.output or Path(f"eval-{args.task}")
    output.mkdir(parents=True, exist_ok=True)

    from affix.bench.quality.evaluator import Evaluator, Journal
    from affix.bench.quality.prompts import DocumentPrompts, FewShotPrompts

    # A set of documents is asked about many times, and then never again.
    with engine_options.open_engine(args, eviction="lru", calibration=args.calibration) as engine:
        examples = FewShotPrompts(engine.prompts, task.shots, args.span_encoding)
        documents = DocumentPrompts(
            engine.prompts,
            engine.info.max_model_len,
            system=args.system,
            gap=args.gap,
            encoding=args.span_encoding,
            samples=task.samples,
        )
        evaluator = Evaluator(
            engine,
            Journal(output / "journal.jsonl"),
            examples.layout if task.shots else documents.layout,
            seed=args.seed,
            generate=not args.no_generate,
            run_code=args.run_generated_code,
            max_tokens=args.max_tokens,
        )
        comparisons = _comparisons(args, bool(task.shots), engine.spec.diffusion)
        several = any(len(question.documents) > 1 for question in task.questions)
        for reference, settings in comparisons.items():
            if args.calibration:
                settings += [replace(each, calibrated=True) for each in settings if each.ratio != 1]
            if several:
                settings.append(Setting(reference.layout, shuffled=True))
        outcomes = _ask(evaluator, task.questions, comparisons)
        # One from each set, or the later ones would find the text between their spans cached.
        timed = task.questions[:: args.questions_per_set][: args.timed]
        rows = summarize(outcomes, _time(evaluator, timed, [s for s in outcomes if not s.shuffled]))
        facts = {
            "task": args.task,
            "questions": len(task.questions),
            "shortened_questions": len(documents.shortened),
            "metric": "/".join(
                sorted({_SCORE_NAMES.get(q.metric, q.metric) for q in task.questions})
            ),
            "options": {key: value for key, value in vars(args).items() if not callable(value)},
            **engine_options.describe_engine(engine),
        }
    _report(rows, facts, output)


def _run_edits(args: argparse.Namespace) -> None:
    from affix.bench.quality import edits

    if args.calibration:
        raise ValueError("--calibration doesn't apply to edits, whose prompts have no spans")
    questions = datasets.read_documents("squad", args.file, 1, args.seed, args.half).questions
    with engine_options.open_engine(args, eviction="lru", discover=True) as engine:
        evaluator = edits.EditEvaluator(engine, questions, args.seed)
        rows = edits.summary([*evaluator.outcomes(args.conversations, args.in_a_row)])
    print(aligned([[*rows[0]], *([*row.values()] for row in rows)], labels=1))


def _read_task(args: argparse.Namespace) -> Task:
    if args.task in datasets.FEW_SHOT_TASKS:
        if args.documents or args.system:
            raise ValueError(f"--documents and --system don't apply to {args.task}")
        if args.questions_per_set:
            raise ValueError(f"--questions-per-set doesn't apply to {args.task}")
        return datasets.read_few_shot(args.task, args.file, args.shots, args.shots_file, args.half)
    if args.shots_file:
        raise ValueError(f"--shots-file doesn't apply to {args.task}")
    if args.against_alone:
        raise ValueError(f"--against-alone doesn't apply to {args.task}: use the layout alone")
    return datasets.read_documents(
        args.task, args.file, args.documents, args.seed, args.half, args.questions_per_set
    )


def _comparisons(args: argparse.Namespace, few_shot: bool, diffusion: bool) -> Comparisons:
    def swept(layout: str) -> list[Setting]:
        return sweep(layout, args.ratios, args.selectors, args.anchors_only, args.depths)

    if few_shot:
        layouts = args.layouts or _FEW_SHOT_LAYOUTS[: None if diffusion else -1]
        if "suffix" in layouts and not diffusion:
            raise ValueError(f"the suffix layout needs a diffusion model; {args.model} is causal")
        return {
            Setting(layout): [Setting(layout + ALONE, 0)] * args.against_alone + swept(layout)
            for layout in layouts
        }
    layouts = args.layouts or _USUAL_DOCUMENT_LAYOUTS
    one_turn = [
        setting
        for layout in sorted(layouts, key=_SWEPT_LAYOUTS.__contains__)
        if layout not in REWORDED
        for setting in (swept(layout) if layout in _SWEPT_LAYOUTS else [Setting(layout, 0)])
    ]
    comparisons = {Setting("packed"): one_turn} if one_turn else {}
    return comparisons | {Setting(name): swept(name) for name in layouts if name in REWORDED}


def _ask(
    evaluator: "Evaluator", questions: list[Question], comparisons: Comparisons
) -> dict[Setting, list["Evaluation"]]:
    outcomes = defaultdict(list)
    with tqdm(desc="Asking", total=len(questions) * len(comparisons), smoothing=0.1) as bar:
        for (reference, settings), together in product(comparisons.items(), _sets(questions)):
            question = together[0]
            try:
                evaluator.answer_together(together, [reference, *settings])
                for question in together:
                    for setting, found in evaluator.compare(question, reference, settings).items():
                        outcomes[setting].append(found)
                    bar.update()
            except RequestError as error:
                raise ValueError(f"question {question.id}: {error}") from error
    return outcomes


def _sets(questions: list[Question]) -> list[list[Question]]:
    """Neighbours that share their documents."""
    return [[*own] for _, own in groupby(questions, lambda each: each.documents or each.id)]


def _time(
    evaluator: "Evaluator", questions: list[Question], settings: list[Setting]
) -> dict[Setting, list[float]]:
    """Never resumed, so that all the times are from one run."""
    seconds = defaultdict(list)
    # Or the prompts just asked would be found whole in the prefix cache.
    evaluator.engine.clear(keep_spans=True)
    for question in tqdm(questions, "Timing", unit="question", disable=not questions):
        for setting in settings:
            seconds[setting].append(evaluator.first_token_seconds(question, setting))
    return seconds


def _report(rows: list[SettingSummary], facts: dict[str, object], output: Path) -> None:
    results = [{**asdict(row), "method": row.setting.method} for row in rows]
    document = {"format": "affix-eval", "version": 1, **facts, "results": results}
    (output / "results.json").write_text(json.dumps(document, indent=1, default=str) + "\n")

    metric = str(facts["metric"])
    title = "{task}, {questions} questions: {model} in {dtype}".format_map(facts)
    title += f", {facts['quantization']} weights" if "quantization" in facts else ""
    title += f", {facts['kv_dtype']} KV" if "kv_dtype" in facts else ""
    print(f"{title}. Brackets hold 95% intervals.")
    if facts["shortened_questions"]:
        print(f"{facts['shortened_questions']} lost their documents' middle, to fit the context.")
    print(aligned(table(rows, metric)))

    from affix.bench.quality import plots

    plots.plot_against_ratio(rows, metric, title, output / "quality.png")
    (output / "latency.png").unlink(missing_ok=True)
    if any(row.seconds for row in rows):
        plots.plot_against_latency(rows, metric, title, output / "latency.png")
    print(f"Results and plots are in {output}.")
