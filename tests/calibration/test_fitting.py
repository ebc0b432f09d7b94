"""`affix calibrate`: its regression, its check, its schedule and its command."""

import json
import random
from itertools import count

import numpy as np
import pytest
import torch

from affix.cluster import cli
from affix.engine import Request
from affix.engine.calibration.held_out import HeldOut
from affix.engine.calibration.prompts import Prompter
from affix.engine.calibration.regression import Regression, solved
from affix.engine.calibration.schedule import Calibrator, passages
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.loading import load_model
from affix.engine.text.builder import PromptBuilder
from support.calibrations import random_calibration
from support.engines import empty_engine, new_engine
from support.tiny_models import reference_model, tiny_model

TEXTS = [f"The {n}th ferry leaves pier {n * 7} at {n + 5}:40." for n in range(12)]
SLOW_FAMILIES = ("phi3", "qwen3", "falcon", "mpt", "gpt_oss", "gemma4_text", "llada", "dream")


def examples(spec, count, lead_in=None):
    prompter = Prompter(PromptBuilder(spec), TEXTS[:4], lead_in, random.Random(1))
    return [prompter.example(4) for _ in range(count)]


def fitted(spec, given):
    regression = Regression(load_model(spec, torch.device("cpu"), "float32"), {})
    for example in given:
        regression.add(example)
    return solved(regression.sums, spec.layers)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_corrections_are_the_least_squares_ones_for_transformers_kv(family):
    def last_layer(tokens, start):
        at = torch.arange(len(tokens))[None] + start
        layer = model(torch.tensor([tokens]), position_ids=at).past_key_values.layers[-1]
        return torch.complex(*layer.keys[0, 0].chunk(2, -1)).numpy(), layer.values[0, 0].numpy()

    spec, model = inspect_model(tiny_model(family)), reference_model(tiny_model(family))
    [example] = examples(spec, 1, lead_in="Some words.")
    exact, rows = last_layer(example.layout.tokens, 0), []
    for span in example.layout.shared:
        encoded = last_layer([*span.encoding.lead_in.tokens, *span.tokens], span.shift)
        own = [each[-len(span) :] for each in encoded]
        wanted = [each[span.position : span.position + len(span)] for each in exact]
        rows.append([np.full((len(span), 1), span.shift), *own, *wanted])
    moved, keys, values, exact_keys, exact_values = map(np.concatenate, zip(*rows, strict=True))
    pairs = zip((moved * keys).T, (exact_keys - keys).T, strict=True)
    ratios = np.concatenate([np.linalg.lstsq(given[:, None], error)[0] for given, error in pairs])
    expected = [*ratios.real, *ratios.imag], np.linalg.lstsq(moved, exact_values - values)[0][0]
    actual = fitted(spec, [example]).corrections[-1][0]
    assert np.abs(actual).max(1).min() > 1e-4
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    "family",
    ["llama", "modernbert", *(pytest.param(f, marks=pytest.mark.slow) for f in SLOW_FAMILIES)],
)
def test_an_engine_takes_what_is_fitted(family, tmp_path):
    spec, row = inspect_model(tiny_model(family)), HeldOut(4)
    given = examples(spec, 2)
    (file := tmp_path / "file").write_bytes(fitted(spec, given).serialized(spec))
    with new_engine(family, calibration=file) as engine:
        row.ask(engine, given)
    lengths = [len(example.answer) for example in given]
    assert all([*map(len, each)] == lengths for each in (row.before, row.after, row.shuffled))
    assert all(0 < abs(gain) < 100 for gain in row.gains)


def test_the_check_is_against_full_attention_on_words_of_the_texts():
    with new_engine(calibration=random_calibration("llama")[0]) as engine:
        [(layout, answer)] = given = examples(engine.spec, 1)
        (row := HeldOut(4)).ask(engine, given)
        actual = [each.logits(Request(layout), answer) for each in (empty_engine(), engine)]
    assert any(bytes(answer).decode().strip() in text for text in TEXTS[:4])
    logits = reference_model(tiny_model("llama"))(torch.tensor([[*layout.tokens, *answer]])).logits
    expected = torch.distributions.Categorical(logits=logits[0, -len(answer) - 1 : -1])
    for [scores], own in zip((row.before, row.after), actual, strict=True):
        kl = torch.distributions.kl_divergence(expected, type(expected)(logits=own))
        torch.testing.assert_close(scores[:, 0], kl, atol=1e-3, rtol=1e-3)
    assert row.shuffled[0][:, 0].mean() > 1e-4


def test_long_texts_are_cut_and_those_held_out_are_never_taught():
    paragraphs = [f"{n}. " + "Some words of it. " * 40 + "End." for n in range(9)]
    taught, held = passages(["\n\n".join(paragraphs[:-1]), "x" * 3000, *[paragraphs[-1]] * 2], 20)
    assert not {*taught} & {*held}
    assert all(len(each) <= 1600 and each[-1] in ".x" for each in taught + held)
    assert all(any(text in each for each in taught + held) for text in paragraphs)
    with pytest.raises(ValueError, match="make 3 passages"):
        passages(TEXTS[:3], 20)


def fit(progress, texts=TEXTS, stop_at=None):
    """Each prompt takes a second."""

    def report(_, used):
        if used == stop_at:
            raise KeyboardInterrupt

    spec, clock = inspect_model(tiny_model("llama")), count().__next__
    return Calibrator(spec, {}, texts, 3, 10, progress, clock=clock).fit(report)


def test_an_interrupted_run_ends_as_a_whole_one_does(tmp_path):
    whole = fit(tmp_path / "whole")
    for second in (1, 3):
        with pytest.raises(KeyboardInterrupt):
            fit(tmp_path / "cut", stop_at=second)
    with pytest.raises(ValueError, match="from a run with other texts"):
        fit(tmp_path / "cut", TEXTS[1:])
    resumed = fit(tmp_path / "cut", stop_at=2)
    np.testing.assert_allclose(resumed.corrections, whole.corrections, atol=1e-6)
    assert resumed.reach == whole.reach
    (tmp_path / "cut").write_bytes(b"not it")
    with pytest.raises(ValueError, match="can't be read"):
        fit(tmp_path / "cut")


def test_the_command_writes_a_file_only_if_it_gained(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "texts").mkdir()
    for number, text in enumerate(TEXTS[:4]):
        (folder / f"{number}.txt").write_text(text)
    output = tmp_path / "fitted.safetensors"
    options = f"--texts {folder} --output {output} --minutes 0.001 --device-cache 8MiB".split()
    assert cli.main(["calibrate", str(tiny_model("gpt2")), *options]) == 1
    assert "not supported for gpt2 models" in capsys.readouterr().err

    # No gain; one that a single answer explains; one that all share.
    for after, status in ([0.4] * 3, 1), ([0, 0.5, 0.4], 1), ([0.2, 0.21, 0.19], 0):
        scores = ([torch.tensor([[kl, 1]]) for kl in each] for each in ([0.4] * 3, after))
        rows = [HeldOut(2, *scores)]
        monkeypatch.setattr(Calibrator, "check", lambda *_, rows=rows: rows)
        assert cli.main(["calibrate", str(tiny_model("llama")), *options]) == status
        printed = capsys.readouterr()
        assert f"{np.mean(after):.3f} (100.0%)" in printed.out
        assert ("gained nothing" in printed.err) == status == (not output.exists())
    assert sorted(tmp_path.iterdir()) == [output, folder]
    with new_engine(calibration=output) as engine:
        assert engine.info.calibrated_reach > 2 * len(TEXTS[0])


@pytest.mark.slow
def test_recorded_requests_are_fitted_as_written_behind_the_lead_in(tmp_path, monkeypatch, capsys):
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in TEXTS[:6]))
    (tmp_path / "sample").write_text("A sample.")
    marked = {"type": "text", "text": "A note.", "span": True}
    messages = [
        {"role": "system", "content": f"See <{TEXTS[0]}> and <{TEXTS[1]}>."},
        {"role": "user", "content": [marked, {"type": "text", "text": " When?"}]},
    ]
    monkeypatch.chdir(tmp_path)
    added, asked, add, ask = [], [], Regression.add, HeldOut.ask
    monkeypatch.setattr(Regression, "add", lambda *given: added.append(given[1]) or add(*given))
    monkeypatch.setattr(HeldOut, "ask", lambda *given: asked.extend(given[2]) or ask(*given))

    def run(*requests):
        (tmp_path / "requests").write_text("\n".join(map(json.dumps, requests)))
        names = "--texts texts.jsonl --requests requests --lead-in sample --output o"
        options = f"{names} --documents 2 --minutes 0.001 --device-cache 8MiB".split()
        cli.main(["calibrate", str(tiny_model("llama")), *options])
        return capsys.readouterr()

    def texts_of(example):
        return [bytes(span.tokens).decode() for span in example.layout.shared]

    assert "line 2: not a chat request" in run({"messages": messages}, {"prompt": "?"}).err
    assert "none of the requests" in run({"messages": [{"role": "user", "content": "Hi"}]}).err
    assert "Shuffled" in run({"messages": messages}).out
    assert texts_of(added[1]) == [*TEXTS[:2], "A note."]
    assert {text for each in asked for text in texts_of(each)}.isdisjoint(TEXTS[:2])
    lead_ins = {span.encoding.lead_in for each in added + asked for span in each.layout.shared}
    assert [bytes(each.tokens[-10:]) for each in lead_ins] == [b"A sample.\n"]
