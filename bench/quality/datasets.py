"""Reads each data set as its authors publish it, or as exported from the Hugging Face hub."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

from affix.bench.quality import structured
from affix.utils.records import Record, read_records, read_text

Metric = Literal["F1", "ROUGE-L", "similarity", "choice", "number", "tests"]

FEW_SHOT_TASKS = ("gsm8k", "mbpp", "qa1")
DOCUMENT_TASKS = ("xquad", "squad", "hotpotqa", "longbench", "code", "json")

_MBPP_PROMPTING, _MBPP_TEST = range(1, 11), range(11, 511)
_SAMPLES = 2
_SQUAD_DOCUMENTS = 4
_BRIEFLY = "Answer in as few words as possible."
_BABI_LINE = re.compile(r"(\d+)\s+([^?]*[^?\s])(?:\s*(\?)\s+(\S+)[\s\d]*)?")

# Metric, answer length and instruction, for the LongBench sets that each kind covers.
_LONGBENCH: dict[tuple[Metric, int, str], str] = {
    ("F1", 32, _BRIEFLY): "hotpotqa 2wikimqa musique triviaqa",
    ("F1", 128, _BRIEFLY): "narrativeqa qasper multifieldqa_en multifieldqa_zh",
    ("ROUGE-L", 128, "Answer from the text above."): "dureader samsum",
    ("ROUGE-L", 512, "Write a summary."): "gov_report qmsum multi_news vcsum",
    ("choice", 64, "Give its type, as in the examples above."): "trec lsht",
    ("number", 32, "Which paragraph does this describe? Give its number."): (
        "passage_retrieval_en passage_retrieval_zh"
    ),
    ("number", 32, "How many different paragraphs are there? Give the number."): "passage_count",
    ("similarity", 64, "Write the next line of the code."): "lcc repobench-p",
}


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    text: str
    answers: tuple[str, ...]
    """Any of these is right. The first is what a shot shows, and what KL is taken over."""
    metric: Metric
    max_tokens: int
    documents: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    tests: str = ""


@dataclass(frozen=True, slots=True)
class Task:
    """What is shared is either the shots, as one span, or each question's documents."""

    questions: list[Question]
    shots: tuple[Question, ...] = ()
    samples: tuple[str, ...] = ()
    """Documents to serve as a lead-in. If half of the file is asked, they are from the other."""
    shuffled: bool = False
    """The questions are in a random order already, and those of one set are together."""


def read_few_shot(
    name: str, path: Path, shots: int, shots_path: Path | None = None, half: int | None = None
) -> Task:
    """The shots are the first of `shots_path`, or else of `path`, where they are then not asked."""
    read = {"gsm8k": _gsm8k, "mbpp": _mbpp, "qa1": _babi}[name]
    questions = read(path)
    pool = read(shots_path) if shots_path else questions
    if name == "mbpp":
        pool = [task for task in pool if int(task.id) in _MBPP_PROMPTING] or pool
        questions = [task for task in questions if int(task.id) in _MBPP_TEST] or questions
    elif name == "qa1":
        # A story's last question, so that no shot is the beginning of another.
        pool = list({_story(question): question for question in pool}.values())
    if len(pool) < shots:
        raise ValueError(
            f"{shots_path or path} has {len(pool)} examples, too few for {shots} shots"
        )
    chosen = tuple(pool[:shots])
    if name == "qa1" and not shots_path:
        questions = [q for q in questions if _story(q) not in set(map(_story, chosen))]
    asked = [question for question in _half(questions, half) if question not in chosen]
    return Task(_some(asked, path), chosen)


def read_documents(
    name: str,
    path: Path,
    documents: int | None,
    seed: int,
    half: int | None = None,
    per_set: int | None = None,
) -> Task:
    """`documents` is how many go with each question. Those that hold the answer always do.

    `per_set` questions share one set of documents, if it is given.
    """
    if name == "hotpotqa":
        questions = _each(path, name, lambda row, id: [_hotpotqa(row, id, documents)])
    elif name == "longbench":
        questions = _each(path, name, lambda row, id: [_longbench(row, id, documents)])
    elif name in ("code", "json"):
        read = structured.about_code if name == "code" else structured.about_records
        questions = [
            Question(str(number), _asked(text), (answer,), "F1", 32, (document,))
            for number, (document, text, answer) in enumerate(read(path), start=1)
        ]
    else:
        questions = _each(path, name, _squad)
    every = list(dict.fromkeys(text for question in questions for text in question.documents))
    samples = every[-_SAMPLES:] if half == 1 else every[:_SAMPLES]
    questions = _some(_half(questions, half), path)
    count = documents or _SQUAD_DOCUMENTS
    if name in ("hotpotqa", "longbench"):
        if per_set:
            raise ValueError(f"--questions-per-set doesn't apply to {name}")
    elif per_set:
        questions = _in_sets(questions, count, per_set, seed)
    else:
        questions = _with_distractors(questions, count, seed)
    return Task(questions, samples=tuple(samples), shuffled=bool(per_set))


def sample(task: Task, limit: int | None, seed: int) -> Task:
    """A smaller sample is the beginning of a larger one."""
    questions = task.questions
    if not task.shuffled:
        questions = random.Random(seed).sample(questions, len(questions))
    return replace(task, questions=questions[:limit])


def _each(
    path: Path,
    name: str,
    convert: Callable[[Record, str], Sequence[Question]],
    csv_columns: Sequence[str] = (),
) -> list[Question]:
    questions: list[Question] = []
    for number, (place, row) in enumerate(read_records(path, csv_columns), start=1):
        try:
            questions += convert(row, str(number))
        except KeyError as error:
            raise ValueError(f"{path}: {place}: {name} needs the field {error}") from error
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: {place}: not a {name} record: {error}") from error
    return questions


def _half(questions: list[Question], half: int | None) -> list[Question]:
    middle = len(questions) // 2
    return {None: questions, 1: questions[:middle], 2: questions[middle:]}[half]


def _some(questions: list[Question], path: Path) -> list[Question]:
    if not questions:
        raise ValueError(f"{path} holds no questions to ask")
    return questions


def _gsm8k(path: Path) -> list[Question]:
    def convert(row: Record, id: str) -> list[Question]:
        answer = re.sub(r"<<.*?>>", "", _text(row["answer"]))
        return [Question(id, f"Question: {_text(row['question'])}", (answer,), "number", 256)]

    # The one set with no lists in its records, so the one that CSV can hold.
    return _each(path, "gsm8k", convert, csv_columns=("question", "answer"))


def _mbpp(path: Path) -> list[Question]:
    def convert(row: Record, _: str) -> list[Question]:
        tests = "\n".join(_texts(row["test_list"]))
        request = _text(row["prompt"] if "prompt" in row else row["text"])
        text = f"{request} It must pass these tests:\n{tests}"
        setup = [*(row.get("test_imports") or ()), row.get("test_setup_code") or ""]
        code = f"```python\n{_text(row['code'])}\n```"
        program = "\n".join([*setup, tests])
        return [Question(str(int(row["task_id"])), text, (code,), "tests", 256, tests=program)]

    return _each(path, "mbpp", convert)


def _babi(path: Path) -> list[Question]:
    questions: list[Question] = []
    story: list[str] = []
    stories = 0
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (line := " ".join(line.split())):
            continue
        if not (match := _BABI_LINE.fullmatch(line)):
            raise ValueError(
                f"{path}: line {number}: not a numbered bAbI fact or answered question"
            )
        index, sentence, asks, answer = match.groups()
        if int(index) == 1:
            story, stories = [], stories + 1
        if asks:
            text = f"{' '.join(story)}\nQuestion: {sentence}?"
            questions.append(Question(f"{stories}.{index}", text, (answer,), "choice", 8))
        else:
            story.append(sentence)
    places = tuple(sorted({question.answers[0] for question in questions}))
    return [replace(question, choices=places) for question in questions]


def _story(question: Question) -> str:
    return question.id.partition(".")[0]


def _squad(row: Record, id: str) -> list[Question]:
    """A whole published file, an article of one, or a row that holds one question."""
    if nested := row.get("data") or row.get("paragraphs"):
        return [q for index, part in enumerate(nested) for q in _squad(part, f"{id}.{index}")]
    context = _text(row["context"])
    questions = []
    for index, entry in enumerate(row.get("qas", [row])):
        given = entry["answers"]
        answers = _texts(given["text"] if isinstance(given, dict) else [a["text"] for a in given])
        if answers:  # SQuAD 2 has questions with none.
            name, text = str(entry.get("id") or f"{id}.{index}"), _asked(entry["question"])
            questions.append(Question(name, text, answers, "F1", 32, (context,)))
    return questions


def _with_distractors(questions: list[Question], count: int, seed: int) -> list[Question]:
    paragraphs = list(dict.fromkeys(question.documents[0] for question in questions))

    def surrounded(question: Question) -> Question:
        draw = random.Random(f"{seed} {question.id}")
        drawn = draw.sample(paragraphs, min(count, len(paragraphs)))
        documents = list(dict.fromkeys([*question.documents, *drawn]))[:count]
        return replace(question, documents=tuple(draw.sample(documents, len(documents))))

    return [surrounded(question) for question in questions]


def _in_sets(questions: list[Question], count: int, per_set: int, seed: int) -> list[Question]:
    """Deals the paragraphs into sets, round after round, until every question has been asked."""
    draw = random.Random(seed)
    unasked: dict[str, list[Question]] = {}
    for question in questions:
        unasked.setdefault(question.documents[0], []).append(question)
    count, asked = min(count, len(unasked)), list[Question]()
    while len(asked) < len(questions):
        deck = draw.sample(list(unasked), len(unasked))
        for start in range(0, len(deck) - count + 1, count):
            documents = tuple(deck[start : start + count])
            own = [question for text in documents for question in unasked[text]]
            for question in draw.sample(own, min(per_set, len(own))):
                unasked[question.documents[0]].remove(question)
                asked.append(replace(question, documents=documents))
    return asked


def _hotpotqa(row: Record, id: str, count: int | None) -> Question:
    context, facts = row["context"], row.get("supporting_facts") or ()
    if isinstance(context, dict):
        context = list(zip(context["title"], context["sentences"], strict=True))
    needed = set(facts["title"] if isinstance(facts, dict) else (title for title, _ in facts))
    distractors = [title for title, _ in context if title not in needed]
    kept = needed | set(distractors[: None if count is None else max(0, count - len(needed))])
    documents = tuple(
        f"{_text(title)}: {' '.join(_texts(sentences))}"
        for title, sentences in context
        if title in kept
    )
    name = str(row.get("_id") or row.get("id") or id)
    return Question(name, _asked(row["question"]), (_text(row["answer"]),), "F1", 32, documents)


def _longbench(row: Record, id: str, count: int | None) -> Question:
    dataset = _text(row["dataset"]).removesuffix("_e")
    kind = next((kind for kind, names in _LONGBENCH.items() if dataset in names.split()), None)
    if kind is None:
        raise ValueError(f"its dataset {dataset!r} is none of {' '.join(_LONGBENCH.values())}")
    metric, max_tokens, instruction = kind
    text = f"{_text(row['input'] or '')}\n{instruction}".lstrip()
    documents = tuple(_passages(_text(row["context"]), count))
    answers, choices = _texts(row["answers"]), _texts(row.get("all_classes") or [])
    if not answers or not documents:
        raise ValueError("its context or its answers are empty")
    return Question(
        str(row.get("_id") or id), text, answers, metric, max_tokens, documents, choices
    )


def _passages(context: str, count: int | None) -> Iterator[str]:
    """The context's own numbered passages, or else pieces of about equal length, cut at lines."""
    cuts = [match.start() for match in re.finditer(r"(?m)^Passage\s\d+:", context)]
    if count or len(cuts) < 2:
        count = count or _SQUAD_DOCUMENTS
        cuts = [context.find("\n", len(context) * piece // count) for piece in range(1, count)]
    for start, end in pairwise(sorted({0, *cuts, len(context)} - {-1})):
        if passage := context[start:end].strip():
            yield passage


def _asked(question: object) -> str:
    return f"Question: {_text(question)}\n{_BRIEFLY}"


def _text(value: object) -> str:
    # A spreadsheet turns an answer like 308 into a number.
    if not isinstance(value, str | int | float):
        raise TypeError(f"{value!r:.60} should be text")
    return str(value).replace("\r\n", "\n").strip()


def _texts(values: object) -> tuple[str, ...]:
    texts = map(_text, values if isinstance(values, list) else [values])
    return tuple(filter(None, texts))
