import argparse
import json

import pytest

from affix.bench.common.random_models import SHAPES, shape_folder
from affix.bench.diffusion import cli as diffusion
from affix.bench.diffusion.runs import PlainLoop, sized_layouts
from affix.engine import Denoising, Request, Reuse, Sampling
from affix.engine.models.checkpoint import inspect_model
from support.engines import empty_engine
from support.tiny_models import tiny_model

SMALL = "--device cpu --dtype float32 --device-cache 16MiB --block-length 8 --max-tokens 16"


def bench(options, *more):
    parser = argparse.ArgumentParser()
    diffusion.add_arguments(parser)
    diffusion.run(parser.parse_args([*f"{SMALL} {options}".split(), *map(str, more)]))


def test_every_layout_holds_one_copy_of_the_span(capsys):
    options = "--span-tokens 320 --query-tokens 14 --batches 4 --json --model"
    bench(options, tiny_model("modernbert"))
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["layout"] for result in results] == ["prefix", "infix", "suffix"]
    token_bytes = inspect_model(tiny_model("modernbert")).kv_shape("float32").bytes_per_token
    for result in results:
        # With the start and end tokens, 32 private ones. A fifth of the span is anchors.
        assert result["no_reuse"]["peak_kv_bytes"] == 4 * (320 + 32) * token_bytes
        assert result["reuse"]["peak_kv_bytes"] == (320 + 4 * (64 + 32)) * token_bytes
        assert result["transformers_tokens_per_second"] > 0


def test_the_grid_runs_on_random_weights(tmp_path, monkeypatch, capsys):
    narrow = {"hidden_size": 56, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 400}
    monkeypatch.setitem(SHAPES, "dream-7b", SHAPES["dream-7b"] | narrow)
    rows = [{"question": f"What is {n} and {n}?", "answer": f"#### {2 * n}"} for n in range(6)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bench("--shape dream-7b --shots 1,2 --batches 1,4 --repeats 1 --gsm8k", tmp_path / "sums.jsonl")
    title, _, *lines = capsys.readouterr().out.splitlines()
    assert "dream-7b with random weights" in title
    assert [line.split()[1:4] for line in lines] == [
        [shots, "prefix", batch] for shots in ("1-shot", "2-shot") for batch in "14"
    ]


def test_the_transformers_loop_writes_what_the_engine_does_without_a_cache():
    engine = empty_engine("modernbert")
    layouts = [
        sized_layouts(engine.prompts, name, 30, query, 1)[0]
        for name, query in [("infix", 9), ("suffix", 20)]
    ]
    passes = list(PlainLoop(engine.spec, "cpu", "float32").passes(layouts, 16, 8, 3))
    sampling = Sampling(max_tokens=16, ignore_eos=True)
    denoising = Denoising(block_length=8, steps_per_block=3, cache="none")
    requests = [Request(layout, sampling, Reuse(cache=False), denoising) for layout in layouts]
    assert len(passes) == 6
    assert passes[-1] == [output.tokens for output in engine.generate_all(requests)]


@pytest.mark.parametrize(
    ("name", "billions"), [("llada-8b", 8.02), ("dream-7b", 7.62), ("llama-2-7b", 6.74)]
)
def test_shapes_have_the_published_sizes(tmp_path, name, billions):
    assert round(inspect_model(shape_folder(name, tmp_path)).parameters / 1e9, 2) == billions


def test_unfair_or_impossible_runs_are_refused():
    with pytest.raises(ValueError, match="is causal"):
        bench("--model", tiny_model("llama"))
    with pytest.raises(ValueError, match="needs a --device-cache above"):
        bench("--batches 64 --model", tiny_model("llada"))
