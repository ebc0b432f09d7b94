"""`affix calibrate`: its model of the engine, its gradients, its schedule and its command."""

import json
import random
from itertools import count

import numpy as np
import pytest
import torch

from affix.cluster import cli
from affix.cluster.commands import calibrate
from affix.engine import Request, Sampling
from affix.engine.calibration import schedule
from affix.engine.calibration.lessons import Teacher
from affix.engine.calibration.schedule import Calibrator, HeldOut, passages
from affix.engine.calibration.student import Student
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.formats.dense import DenseFormat
from affix.engine.models.formats.selection import Formats
from affix.engine.models.loading import read_checkpoint
from affix.engine.models.low_rank import lay_out
from affix.engine.models.ranks import ALONE
from affix.engine.models.transformer import Model
from support.calibrations import MOST_SPANS, random_calibration
from support.engines import new_engine
from support.tiny_models import reference_model, tiny_model

TEXTS = [f"The {n}th ferry leaves pier {n * 7} at {n + 5}:40." for n in range(12)]
SLOW_FAMILIES = ("mistral", "qwen3", "falcon", "phi3", "smollm3", "gemma4_text", "llada", "dream")


def student_and_lesson(family, engine):
    dense, cpu = Formats(DenseFormat(), DenseFormat()), torch.device("cpu")
    spec, _, weights = read_checkpoint(engine.spec, cpu, torch.float32, formats=dense)
    student, teacher = Student(Model(spec, weights), MOST_SPANS), Teacher(engine, random.Random(1))
    [examples] = teacher.examples(TEXTS[:4], [4], TEXTS)
    lesson = teacher.lesson(examples[:3])

    def logits(factors):
        adapter = lay_out(factors, spec, weights, ALONE)
        return student.logits(lesson.examples, lesson.positions, adapter)

    return logits, lesson


@pytest.mark.parametrize(
    "family",
    ["granitemoe", "modernbert", *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW_FAMILIES)],
)
def test_the_student_predicts_what_the_engine_does_and_has_true_gradients(family):
    path, calibration = random_calibration(family)
    with new_engine(family, calibration=path) as engine:
        logits, lesson = student_and_lesson(family, engine)
        expected = [
            engine.logits(
                Request(layout, Sampling(max_tokens=len(answer))),
                () if engine.spec.diffusion else answer,
            )
            for layout, answer, _ in lesson.examples
        ]
    factors = {m: [*map(torch.tensor, pair)] for m, pair in calibration.factors.items()}
    first = next(iter(factors.values()))[1].requires_grad_()
    actual = logits(factors)
    torch.testing.assert_close(actual[lesson.answering], torch.cat(expected), atol=1e-3, rtol=0)

    lesson.compare(actual)[:, 0].sum().backward()
    step, losses = 1e-3 * first.grad / first.grad.norm(), []
    with torch.no_grad():
        for move in (step, -2 * step):
            first += move
            losses.append(lesson.compare(logits(factors))[:, 0].double().sum())
    assert float(losses[0] - losses[1]) / 2e-3 == pytest.approx(float(first.grad.norm()), rel=0.05)


def test_lessons_hold_full_attentions_predictions_for_their_positions():
    with new_engine() as engine:
        teacher = Teacher(engine, random.Random(0))
        examples = teacher.examples(TEXTS[:3], [2, 3], TEXTS)[1][:1]
        lesson = teacher.lesson(examples, shuffle=True)
    [(layout, answer, _)], [positions] = lesson.examples, lesson.positions
    logits = reference_model(tiny_model("llama"))(torch.tensor([[*layout.tokens, *answer]])).logits
    kl, same_top = lesson.compare(logits[0, positions]).T
    assert (lesson.spans, int(lesson.answering.sum())) == (3, len(answer))
    assert kl.abs().max() < 1e-4 < lesson.shuffled[:, 0].mean()
    assert same_top.all()


def test_a_masked_lesson_holds_full_attentions_predictions_too():
    with new_engine("modernbert") as engine:
        teacher = Teacher(engine, random.Random(0))
        lessons = [teacher.lesson([each]) for each in teacher.examples(TEXTS[:2], [2], TEXTS)[0]]
    model = reference_model(tiny_model("modernbert"))
    for lesson in lessons:
        [(layout, masks, anchors)], [positions] = lesson.examples, lesson.positions
        canvas = layout.tokens
        canvas[layout.prompt_end : layout.prompt_end] = masks
        logits = model(torch.tensor([canvas])).logits[0, positions]
        assert lesson.compare(logits)[:, 0].abs().max() < 1e-4
        assert len(positions) > len(masks)
        assert anchors


def test_long_texts_are_cut_and_those_held_out_are_never_taught():
    paragraphs = [f"{n}. " + "Some words of it. " * 40 + "End." for n in range(9)]
    taught, held = passages(["\n\n".join(paragraphs[:-1]), "x" * 3000, *[paragraphs[-1]] * 2], 20)
    assert not {*taught} & {*held}
    assert all(len(each) <= 1600 and each[-1] in ".x" for each in taught + held)
    assert all(any(text in each for each in taught + held) for text in paragraphs)
    with pytest.raises(ValueError, match="make 3 passages"):
        passages(TEXTS[:3], 20)


def fit(progress, texts=TEXTS, stop_at=None):
    """Each set of lessons and each step takes a second."""

    def report(_, used):
        if used == stop_at:
            raise KeyboardInterrupt

    options = {"model": tiny_model("llama"), "dtype": "float32", "device_cache": 8 << 20}
    spec, clock = inspect_model(options["model"]), count().__next__
    return Calibrator(spec, options, texts, 3, 24, progress, clock=clock).run(report)


@pytest.mark.slow
def test_it_learns_and_an_interrupted_run_ends_as_a_whole_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(schedule, "_TEACHING_SHARE", 0.125)
    whole, rows = fit(tmp_path / "whole")
    assert [row.spans for row in rows] == [2, 3]
    assert sum(row.after[0] for row in rows) < 0.98 * sum(row.before[0] for row in rows)
    for row in rows:
        assert row.tokens <= 12 * len(row.gains)
        assert sum(row.gains) == pytest.approx(row.tokens * (row.before[0] - row.after[0]), 1e-3)

    for second in (3, 10):
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path / "cut", stop_at=second)
    with pytest.raises(ValueError, match="from a run with other texts"):
        fit(tmp_path / "cut", TEXTS[1:])
    resumed, _ = fit(tmp_path / "cut", stop_at=5)
    for module, pair in whole.factors.items():
        np.testing.assert_allclose(resumed.factors[module][1], pair[1], atol=1e-5)
    (tmp_path / "cut").write_bytes(b"not it")
    with pytest.raises(ValueError, match="can't be read"):
        fit(tmp_path / "cut")


def test_the_command_writes_a_file_only_if_it_gained(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "texts").mkdir()
    for number, text in enumerate(TEXTS[:4]):
        (folder / f"{number}.txt").write_text(text)
    output = tmp_path / "fitted.safetensors"
    options = f"--texts {folder} --output {output} --minutes 0.001 --device-cache 8MiB".split()
    assert cli.main(["calibrate", str(tiny_model("mpt")), *options]) == 1
    assert "not supported for mpt models" in capsys.readouterr().err

    # No gain; one that a single answer explains; one that all share.
    for share, gains, status in (1, [0, 0, 0], 1), (0.5, [1.1, -0.2, 0], 1), (0.5, [0.3] * 3, 0):
        rows = [HeldOut(2, 9, [0.2, 0.5], [0.2 * share, 0.75], None, gains)]
        monkeypatch.setattr(schedule, "_summary", lambda *_, rows=rows: rows)
        assert cli.main(["calibrate", str(tiny_model("llama")), *options]) == status
        printed = capsys.readouterr()
        assert f"{0.2 * share:.3f} (75.0%)" in printed.out
        assert ("gained nothing" in printed.err) == status == (not output.exists())
    assert sorted(tmp_path.iterdir()) == [output, folder]
    with new_engine(calibration=output) as engine:
        assert engine.info.calibrated_spans == 2


@pytest.mark.slow
def test_recorded_requests_are_taught_as_they_were_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in TEXTS[:6]))
    marked = {"type": "text", "text": "A note.", "span": True}
    messages = [
        {"role": "system", "content": f"See <{TEXTS[0]}> and <{TEXTS[1]}>."},
        {"role": "user", "content": [marked, {"type": "text", "text": " When?"}]},
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(calibrate, "_LEAST_GAIN", 1)  # So that its progress stays.

    def run(*requests):
        (tmp_path / "requests").write_text("\n".join(map(json.dumps, requests)))
        names = "--texts texts.jsonl --requests requests --output o"
        options = f"{names} --documents 2 --minutes 0.001 --device-cache 8MiB".split()
        assert cli.main(["calibrate", str(tiny_model("llama")), *options]) == 1
        return capsys.readouterr().err

    assert "line 2: not a chat request" in run({"messages": messages}, {"prompt": "?"})
    assert "none of the requests can be used" in run({"messages": messages[1:]})
    assert "gained nothing" in run({"messages": messages})
    progress = torch.load(tmp_path / "o.progress", weights_only=False)
    [(layout, _, _)] = progress.lessons[-1].examples
    assert [bytes(span.tokens).decode() for span in layout.shared] == [*TEXTS[:2], "A note."]
    held = {bytes(span.tokens).decode() for span in progress.held_out[0].examples[0].layout.shared}
    assert held.isdisjoint(TEXTS[:2])
