import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from affix.bench.quality.datasets import read_documents, read_few_shot, sample

SUMS = [{"question": f"Café {n}\u2028+ 1?", "answer": f"<<{n}+1>>#### {n + 1}"} for n in range(5)]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in SUMS)


def write(tmp_path, content, name="data.json"):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        gzip.compress(LINES.encode()),
        json.dumps(SUMS, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in SUMS),
    ],
    ids=["windows", "utf-16", "no-mark", "gzip", "array", "indented"],
)
def test_files_as_people_save_them(tmp_path, content):
    task = read_few_shot("gsm8k", write(tmp_path, content), 2)
    assert [shot.answers for shot in task.shots] == [("#### 1",), ("#### 2",)]
    assert [q.text for q in task.questions] == [f"Question: {row['question']}" for row in SUMS[2:]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gsm8k", LINES + '\n\n{"question": "?"}', "line 7: gsm8k needs the field 'answer'"),
        ("gsm8k", LINES + '\n{"question": ', "line 6: not valid JSON"),
        ("gsm8k", '[{"question": null, "answer": "1"}]', "item 1: .*None should be text"),
        ("gsm8k", "", "0 examples, too few for 2 shots"),
        ("mbpp", "[1]", "item 1: expected a JSON object"),
        ("qa1", "1 Ann left.\n2 Where is Ann?", "line 2: not a numbered bAbI"),
    ],
)
def test_bad_files_name_the_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_few_shot(name, write(tmp_path, content), 2)


def test_gsm8k_from_a_spreadsheet(tmp_path):
    saved = "Question;Answer\r\nCafé, 1 + 1?;#### 2\r\n".encode("cp1252")
    [question] = read_few_shot("gsm8k", write(tmp_path, saved), 0).questions
    assert (question.text, question.answers) == ("Question: Café, 1 + 1?", ("#### 2",))


def test_a_story_used_as_a_shot_is_not_asked(tmp_path):
    stories = (
        "1 Ann went to the attic.\n2 Where is Ann? \tattic\t1\n"
        "3 Ann ran to the yard.\n4 Where is Ann? \tyard\t3\n"
        "1 Bo went to the shed.\n2 Where is Bo?   shed   1\n"
    )
    task = read_few_shot("qa1", write(tmp_path, stories), 1)
    [shot], [asked] = task.shots, task.questions
    assert shot.text == "Ann went to the attic. Ann ran to the yard.\nQuestion: Where is Ann?"
    assert (asked.answers, asked.choices) == (("shed",), ("attic", "shed", "yard"))


def test_squad_reads_alike_as_published_and_as_hub_rows(tmp_path):
    paragraphs, rows = [], []
    for n in range(9):
        asked, answers = {"id": f"q{n}", "question": "Which?"}, [str(n)] if n else []
        qas = [{**asked, "answers": [{"text": text} for text in answers]}]
        paragraphs.append({"context": f"Text {n}.", "qas": qas})
        rows.append({**asked, "context": f"Text {n}.", "answers": {"text": answers}})
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    task = read_documents("squad", write(tmp_path, {"data": [{"paragraphs": paragraphs}]}), None, 0)
    assert task == read_documents("squad", tmp_path / "rows.parquet", None, 0)
    assert [len(set(q.documents)) for q in task.questions] == [4] * 8
    assert len({q.documents.index(f"Text {q.answers[0]}.") for q in task.questions}) > 1
    assert sample(task, 3, 7).questions == sample(task, 6, 7).questions[:3]


def test_hotpotqa_keeps_its_supporting_paragraphs(tmp_path):
    context = [[title, ["One.", " Two."]] for title in "ABCDE"]
    facts = [["C", 0], ["E", 1]]
    path = write(
        tmp_path, [{"question": "?", "answer": "no", "context": context, "supporting_facts": facts}]
    )
    [question] = read_documents("hotpotqa", path, 3, 0).questions
    assert question.documents == ("A: One. Two.", "C: One. Two.", "E: One. Two.")


def test_longbench_sets_have_their_own_metrics(tmp_path):
    passages, lines = "Passage 1:\nUp.\n\nPassage 2:\nDown.", "\n".join("abcdefgh")
    rows = [
        {"dataset": name, "input": "", "context": context, "answers": ["x"], "all_classes": classes}
        for name, context, classes in [
            ("hotpotqa_e", passages, None),
            ("gov_report", lines, None),
            ("trec", "one line", ["x", "y"]),
        ]
    ]
    qa, summary, trec = read_documents("longbench", write(tmp_path, rows), None, 0).questions
    assert (qa.metric, qa.documents) == ("F1", ("Passage 1:\nUp.", "Passage 2:\nDown."))
    assert (summary.metric, summary.documents) == ("ROUGE-L", ("a\nb", "c\nd", "e\nf", "g\nh"))
    assert (trec.metric, trec.choices, trec.documents) == ("choice", ("x", "y"), ("one line",))
    with pytest.raises(ValueError, match="dataset 'other' is none of hotpotqa"):
        read_documents("longbench", write(tmp_path, [{**rows[0], "dataset": "other"}]), None, 0)


def test_the_published_files(reference_dir):
    data = reference_dir / "data"
    tasks = [
        read_few_shot("gsm8k", data / "gsm8k/test.jsonl", 4, data / "gsm8k/train_first200.jsonl"),
        read_few_shot("mbpp", data / "mbpp/mbpp.jsonl", 4),
        read_few_shot("qa1", data / "babi/qa1_single-supporting-fact_test.txt", 2),
        read_documents("xquad", data / "xquad/xquad.en.json", None, 0),
        read_documents("hotpotqa", data / "hotpotqa/hotpot_dev_distractor_sample.json", None, 0),
    ]
    assert [len(task.questions) for task in tasks] == [1319, 500, 990, 632, 103]


def test_sets_ask_every_question_once_of_documents_that_hold_its_answer(tmp_path):
    rows = [
        {"id": f"{n}.{k}", "context": f"Text {n}.", "question": "?", "answers": {"text": [f"{n}"]}}
        for n in range(14)
        for k in range(4)
    ]
    (tmp_path / "squad.json").write_text(json.dumps(rows))
    task = read_documents("squad", tmp_path / "squad.json", 3, 0, half=2, per_set=5)
    asked = sample(task, None, 0).questions
    assert sorted(question.id for question in asked) == sorted(row["id"] for row in rows[28:])
    assert all(f"Text {q.answers[0]}." in q.documents and len(q.documents) == 3 for q in asked)
    assert len({question.documents for question in asked[:10]}) == 2
    assert task.samples == ("Text 0.", "Text 1.")
    assert not {text for question in asked for text in question.documents} & set(task.samples)


def test_questions_about_code(tmp_path):
    function = "def area(width, height):\n" + "    pass\n" * 4 + "    return width * height"
    (tmp_path / "shapes.py").write_text(f"import os\n\n\n{function}\n\n\ndef short(x): return x\n")
    questions = read_documents("code", tmp_path, 4, 0).questions
    assert [q.answers for q in questions] == [("width, height",), ("width * height",)]
    assert {q.documents for q in questions} == {(function,)}
    (tmp_path / "broken.py").write_text("def (")
    with pytest.raises(ValueError, match=r"broken\.py is not Python"):
        read_documents("code", tmp_path, 4, 0)


def test_questions_about_json(tmp_path):
    record = {"name": "Hestøy", "tags": ["north"], "people": 112}
    (tmp_path / "islands.json").write_text(json.dumps([record]))
    [question] = read_documents("json", tmp_path / "islands.json", 4, 0).questions
    assert "the people of the record whose name is Hestøy?" in question.text
    assert (question.answers, json.loads(question.documents[0])) == (("112",), record)
