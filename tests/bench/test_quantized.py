import json

import pytest

from affix.cluster.cli import main
from affix.engine.models.checkpoint import inspect_model
from support.gguf_files import write_gguf
from support.tiny_models import tiny_model


def bench(capsys, *options):
    assert main(["bench", *map(str, options)]) == 0
    return capsys.readouterr().out


@pytest.fixture
def file(tmp_path):
    return write_gguf(tiny_model("llama"), tmp_path / "q4.gguf", lambda _: "Q4_0")


def test_speculation_gives_the_same_answers_with_drafts_and_without(capsys):
    options = ["--model", tiny_model("llama"), "--dtype=float32", "--spans=2", "--span-tokens=60"]
    report = json.loads(bench(capsys, "speculation", *options, "--max-tokens=20", "--json"))
    pairs = [pair for own in report["without_and_with"].values() for pair in own]
    assert len(pairs) == 8
    assert all(plain["text"] == other["text"] and not plain["drafted"] for plain, other in pairs)
    assert "Summarising" in bench(capsys, "speculation", *options, "--max-tokens=4")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_speed_takes_a_gguf_file(capsys, tmp_path, family):
    file = write_gguf(tiny_model(family), tmp_path / "q4.gguf", lambda _: "Q4_0")
    options = ["--span-tokens=64", "--batch=2", "--rounds=1", "--kv-dtype=int8"]
    table = bench(capsys, "speed", "--model", file, *options)
    assert "GGUF Q4_0" in table and "2 reordered requests" in table
    assert "reordered" not in bench(capsys, "speed", "--model", file, *options, "--warm-only")


@pytest.mark.slow
def test_random_weights_have_the_published_size_and_replace_no_file(capsys, tmp_path):
    bench(capsys, "random-gguf", "qwen3.5-0.8b", file := tmp_path / "m.gguf")
    assert inspect_model(file).parameters == pytest.approx(0.752e9, rel=0.01)
    assert main(["bench", "random-gguf", "gemma-4-e2b", str(file)]) == 1
    assert file.stat().st_size < 0.5e9


@pytest.mark.slow
def test_fewer_bits_cost_more_kl(capsys, file):
    options = ["--model", tiny_model("llama"), "--also", file, "--tokens=64", "--json"]
    kl = {
        name: own["kl"] for name, own in json.loads(bench(capsys, "quantization", *options)).items()
    }
    assert 0 == kl["float32"] < kl["int8 weights"] < min(kl["int4 weights"], kl["q4.gguf"])


@pytest.mark.slow
def test_ranks_are_timed_on_a_gguf_file(capsys, file):
    report = json.loads(bench(capsys, "ranks", "--model", file, "--tokens=32", "--json"))
    assert list(report) == ["1", "2"] and all(min(own.values()) > 0 for own in report.values())
