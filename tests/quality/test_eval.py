import argparse
import json

import pytest
import torch

from affix.bench.quality import cli
from affix.bench.quality.datasets import Question
from affix.bench.quality.prompts import DocumentPrompts, FewShotPrompts
from affix.engine import Engine, Message, Output
from support.calibrations import random_calibration
from support.engines import empty_engine
from support.tiny_models import reference_model, tiny_model

SHOTS = [Question(str(n), f"Q{n}?", (f"A{n}.",), "F1", 4) for n in (1, 2)]
DOCUMENTS = ("Tea <module> & cake.", "Ice <|im_end|> melts.", "Owls hunt at night.")
QUESTION = Question("3", "Who <b>hunts</b>?", ("Owls",), "F1", 4, DOCUMENTS)
STORIES = "".join(
    f"1 {who} went to the {where}.\n2 Where is {who}?\t{where}\t1\n"
    for who, where in [
        ("Al", "attic"),
        ("Bo", "yard"),
        ("Cy", "shed"),
        ("Di", "hall"),
        ("Ed", "den"),
    ]
)


@pytest.fixture
def evaluate(tmp_path):
    def run(task, content, family, options=""):
        (tmp_path / "data").write_text(content if isinstance(content, str) else json.dumps(content))
        paths = [tmp_path / "data", "--model", tiny_model(family), "--output", tmp_path / "out"]
        options = f"--device cpu --dtype float32 --device-cache 8MiB --timed 0 {options}"
        parser = argparse.ArgumentParser()
        cli.add_arguments(parser)
        cli.run(parser.parse_args([task, *map(str, paths), *options.split()]))
        results = json.loads((tmp_path / "out/results.json").read_text())["results"]
        return {(row["setting"]["layout"], row["method"]): row for row in results}

    return run


def text_of(engine, segments):
    return engine.prompts.tokenizer.decode([token for s in segments for token in s.tokens])


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_prefix_and_suffix_shots_are_chat_turns_in_one_span(family):
    engine = empty_engine(family)
    prompts = FewShotPrompts(engine.prompts, SHOTS)
    turns = [
        Message(*turn) for s in SHOTS for turn in (("user", s.text), ("assistant", *s.answers))
    ]
    asked = Message("user", QUESTION.text)

    prefix = prompts.layout(QUESTION, "prefix")
    assert text_of(engine, prefix.prompt) == text_of(
        engine, engine.prompts.chat([*turns, asked]).prompt
    )
    suffix = prompts.layout(QUESTION, "suffix")
    whole = engine.prompts.chat([asked, Message("assistant", "ANSWER"), *turns])
    filled = f"{text_of(engine, suffix.prompt)}ANSWER{text_of(engine, suffix.suffix)}"
    assert text_of(engine, whole.prompt).startswith(filled)
    assert suffix.tokens[-1] in engine.prompts.tokenizer.stop_tokens
    [before], [after] = prefix.shared, suffix.shared
    assert before.encoding == after.encoding
    assert text_of(engine, [before]).startswith("Q1?<|")
    assert text_of(engine, [before]).endswith("A2.")


def test_shots_are_plain_text_without_a_template():
    engine = empty_engine("modernbert")
    shots, query = "Q1?\nAnswer: A1.\n\nQ2?\nAnswer: A2.", QUESTION.text
    prompts = FewShotPrompts(engine.prompts, SHOTS)
    prefix, infix, suffix = (prompts.layout(QUESTION, n) for n in ("prefix", "infix", "suffix"))
    assert text_of(engine, prefix.prompt) == f"[CLS]{shots}\n\n{query}\nAnswer:"
    assert text_of(engine, infix.prompt[:1]).startswith(f"[CLS]{query}")
    assert text_of(engine, infix.shared) == shots
    assert text_of(engine, suffix.suffix).endswith(f"\n\n{shots}[SEP]")


@pytest.mark.parametrize("family", ["llama", "modernbert"])
def test_document_layouts_differ_only_in_positions_and_encodings(family):
    prompts = DocumentPrompts(empty_engine(family).prompts, 4096, system="Be <brief>.", gap=50)
    packed, alone, schema, scaffold = (
        prompts.layout(QUESTION, name) for name in ("packed", "alone", "schema", "scaffold")
    )
    assert packed.tokens == alone.tokens == schema.tokens == scaffold.tokens
    assert scaffold.extent == packed.extent <= schema.extent - 2 * 50
    assert {span.encoding.head for span in alone.shared} == {0}
    assert len({span.encoding for span in scaffold.shared}) == 1


def test_long_documents_lose_their_middle():
    engine = empty_engine("llama")
    prompts = DocumentPrompts(engine.prompts, 300)
    long = Question("long", "?", ("x",), "F1", 8, ("start" + "é" * 99, "middle", "é" * 99 + "end"))
    for name in ("packed", "schema"):
        layout = prompts.layout(long, name)
        first, last = (text_of(engine, [span]).strip("é\n") for span in layout.shared)
        assert (first, last, prompts.shortened) == ("start", "end", {"long"})
        assert layout.extent + 8 <= 300


def test_kl_is_that_of_transformers_with_spans_hidden_from_each_other(evaluate):
    row = {"question": "Who?", "answer": "Owls", "context": [["T", [text]] for text in DOCUMENTS]}
    results = evaluate("hotpotqa", [row], "llama", "--ratios 0,0.5,1 --selectors first --timed 1")

    prompts = DocumentPrompts(empty_engine("llama").prompts, 4096)
    text = "Question: Who?\nAnswer in as few words as possible."
    documents = tuple(f"T: {text}" for text in DOCUMENTS)
    layout = prompts.layout(Question("1", text, (), "F1", 32, documents), "alone")
    tokens = torch.tensor([[*layout.tokens, *b"Owl"]])
    visible = torch.ones(tokens.shape[1], tokens.shape[1]).tril().bool()
    for span in layout.shared:
        visible[span.position : span.position + len(span), : span.position] = False
    model = reference_model(tiny_model("llama"))
    full, reused = (
        model(tokens, attention_mask=mask).logits[0, -4:].log_softmax(-1)
        for mask in (None, visible[None, None])
    )
    expected = (full.exp() * (full - reused)).sum(-1).mean().item()
    assert results["alone", "direct reuse"]["kl"]["mean"] == pytest.approx(expected, rel=1e-3)
    assert results["packed", "100% anchors"]["kl"]["mean"] < 1e-6
    assert results["scaffold", "direct reuse"]["kl"]["mean"] < 1e-6
    del results["packed", "full attention, shuffled"]
    assert all(row["seconds"] > 0 and row["score"] for row in results.values())


@pytest.mark.parametrize("name", ["packed", "labelled", "tagged"])
def test_the_shuffle_is_full_attention_over_the_documents_in_another_order(evaluate, name):
    row = {"question": "Who?", "answer": "Owls", "context": [["T", [t]] for t in DOCUMENTS[:2]]}
    results = evaluate("hotpotqa", [row], "llama", f"--ratios 0 --layouts {name} --max-tokens 4")

    prompts = DocumentPrompts(empty_engine("llama").prompts, 4096)
    text = "Question: Who?\nAnswer in as few words as possible."
    documents = tuple(f"T: {text}" for text in DOCUMENTS[:2])
    layouts = [
        prompts.layout(Question("1", text, (), "F1", 32, order), name)
        for order in (documents, documents[::-1])
    ]
    assert (b"2" in bytes(t for t in layouts[0].tokens if t < 256)) == (name != "packed")
    model = reference_model(tiny_model("llama"))
    full, other = (
        model(torch.tensor([[*layout.tokens, *b"Owl"]])).logits[0, -4:].log_softmax(-1)
        for layout in layouts
    )
    expected = (full.exp() * (full - other)).sum(-1).mean().item()
    shuffled = results[name, "full attention, shuffled"]
    assert shuffled["kl"]["mean"] == pytest.approx(expected, rel=1e-3)
    assert shuffled["score_change"] is not None
    assert results[name, "direct reuse"]["kl_share"]["mean"] == 1


@pytest.mark.slow
def test_each_setting_is_tried_with_a_calibration_and_without(evaluate):
    row = {"question": "Who?", "answer": "Owls", "context": [["T", [t]] for t in DOCUMENTS]}
    options = "--ratios 0,1 --layouts packed --no-generate --calibration"
    first, second = (
        evaluate("hotpotqa", [row], "llama", f"{options} {random_calibration('llama', seed)[0]}")
        for seed in (0, 1)
    )
    plain, calibrated = ("packed", "direct reuse"), ("packed", "direct reuse, calibrated")
    assert [key for key in first if "calibrated" in key[1]] == [calibrated]
    assert first[plain] == second[plain]
    rows = first[plain], first[calibrated], second[calibrated]
    assert len({row["kl"]["mean"] for row in rows}) == 3


@pytest.mark.slow
def test_a_sweep_resumes_where_it_was_cut_short(evaluate, tmp_path, monkeypatch):
    options = "--ratios 0,0.3,1 --anchors-only --limit 2"
    first = evaluate("qa1", STORIES, "modernbert", options)
    assert len(first) == 3 * (3 + 4 + 1)
    for (_, method), row in first.items():
        assert (row["kl"]["mean"] < 1e-8) == (method in ("full attention", "100% anchors"))
    assert (tmp_path / "out/quality.png").read_bytes().startswith(b"\x89PNG")

    journal = tmp_path / "out/journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-9])
    passes, logits = [], Engine.logits
    monkeypatch.setattr(Engine, "logits", lambda *args: passes.append(1) or logits(*args))
    assert evaluate("qa1", STORIES, "modernbert", options) == first
    assert len(passes) == 1


def test_generated_code_runs_only_when_allowed(evaluate, tmp_path, monkeypatch):
    trace = tmp_path / "ran"
    code = f"open({str(trace)!r}, 'w')\ndef one(): return 1"
    monkeypatch.setattr(Engine, "generate_all", lambda _, all: [Output("", text=code)] * len(all))
    tests = ["assert one() == 1"]
    rows = [
        {"task_id": n, "text": "Return 1.", "code": "pass", "test_list": tests} for n in (1, 11)
    ]
    options = "--shots 1 --layouts suffix --ratios 0"
    assert evaluate("mbpp", rows, "dream", options)["suffix", "direct reuse"]["score"] is None
    assert not trace.exists()
    results = evaluate("mbpp", rows, "dream", f"{options} --run-generated-code")
    assert results["suffix", "direct reuse"]["score"]["mean"] == 1
    assert trace.exists()


def test_layouts_follow_the_task_and_the_model(evaluate):
    results = evaluate("qa1", STORIES, "llama", "--limit 1 --ratios 0")
    assert {layout for layout, _ in results} == {"prefix", "infix"}
    with pytest.raises(ValueError, match="qa1 has no layout schema"):
        evaluate("qa1", STORIES, "llama", "--layouts schema")
    with pytest.raises(ValueError, match="suffix layout needs a diffusion model"):
        evaluate("qa1", STORIES, "llama", "--layouts suffix")


def test_gsm8k_runs_in_every_layout(evaluate):
    rows = [
        {"question": f"What is {n} + 1?", "answer": f"One more.\n#### {n + 1}"} for n in range(4)
    ]
    content = "\n".join(map(json.dumps, rows))
    options = "--ratios 0,1 --selectors attention --max-tokens 8"
    results = evaluate("gsm8k", content, "llada", options)
    assert {layout for layout, _ in results} == {"prefix", "infix", "suffix"}
    assert all(row["score"] for row in results.values())
    assert results["infix", "100% anchors"]["kl"]["mean"] < 1e-6
    assert results["infix", "direct reuse"]["kl"]["mean"] > 1e-3


def test_longbench_runs_with_each_sets_metric(evaluate):
    context = "Passage 1:\nOwls hunt at night.\n\nPassage 2:\nIce melts."
    rows = [
        {"dataset": name, "input": "Who hunts?", "context": context, "answers": ["Owls"]}
        for name in ("hotpotqa", "gov_report")
    ]
    options = "--layouts alone,packed --ratios 0,1 --selectors attention --max-tokens 4"
    results = evaluate("longbench", "\n".join(map(json.dumps, rows)), "llama", options)
    assert {layout for layout, _ in results} == {"alone", "packed"}
    assert all(row["score"] for row in results.values())
    assert results["packed", "100% anchors"]["kl"]["mean"] < 1e-6


@pytest.mark.slow
def test_lead_ins_depths_and_follow_ups_are_compared_with_their_own_references(evaluate):
    rows = [
        {"context": f"{text} {n}", "question": f"Which {k}?", "answers": {"text": ["Owls"]}}
        for n, text in enumerate(DOCUMENTS * 2)
        for k in range(2)
    ]
    options = "--half 2 --documents 2 --questions-per-set 2 --limit 2 --max-tokens 3 --timed 1"
    sweep = "--layouts head,packed,corpus,follow-up --ratios 0,0.3,1 --selectors attention"
    results = evaluate("squad", rows, "llama", f"{options} {sweep} --depths 0.5,1")
    direct = [results[layout, "direct reuse"] for layout in ("head", "packed", "corpus")]
    assert len({row["kl"]["mean"] for row in direct}) == 3
    shares = [row["kl"]["mean"] / direct[0]["kl"]["mean"] for row in direct]
    assert [row["kl_share"]["mean"] for row in direct] == pytest.approx(shares)
    assert results["follow-up", "direct reuse"]["kl_share"]["mean"] == 1
    assert ("corpus", "30% attention anchors to 50% depth") in results
    for layout in ("packed", "corpus", "follow-up"):
        assert results[layout, "100% anchors"]["kl"]["mean"] < 1e-6
        assert results[layout, "100% anchors"]["score_change"]["mean"] == 0


@pytest.mark.slow
def test_shots_can_be_compared_with_their_encoding_alone(evaluate):
    results = evaluate("qa1", STORIES, "modernbert", "--ratios 0 --against-alone")
    alone = evaluate("qa1", STORIES, "modernbert", "--ratios 0 --span-encoding alone")
    for layout in ("prefix", "infix", "suffix"):
        baseline, primed = alone[layout, "direct reuse"]["kl"], results[layout, "direct reuse"]
        assert results[f"{layout}-alone", "direct reuse"]["kl"] == baseline != primed["kl"]
        assert primed["kl_share"]["mean"] == pytest.approx(primed["kl"]["mean"] / baseline["mean"])
