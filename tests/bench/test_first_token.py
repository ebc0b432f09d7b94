import argparse
import itertools
import json
import os
import socket

import pytest
import torch

from affix.bench import cli
from affix.bench.common import machine
from affix.bench.common.documents import Documents
from affix.bench.common.machine import Limits, Machine
from affix.bench.latency.contenders import Transformers
from affix.engine import Engine
from affix.engine.models.checkpoint import inspect_model
from affix.engine.text.builder import PromptBuilder
from affix.policies.costs import Costs
from support.local_server import local_server
from support.tiny_models import reference_model, tiny_model

SMALL = ["--spans=3", "--span-tokens=160", "--batch=4", "--rounds=1"]


def bench(name, *options, model="llama"):
    parser = argparse.ArgumentParser()
    cli.add_arguments(parser)
    folder = tiny_model(model) if isinstance(model, str) else model
    engine = [f"--model={folder}", "--device=cpu", "--dtype=float32", "--device-cache=8MiB"]
    cli.run(parser.parse_args([name, *engine, *map(str, options)]))


@pytest.fixture(autouse=True)
def quick_machine(monkeypatch):
    monkeypatch.setattr(machine, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setattr(machine, "_WIDTH", 128)
    monkeypatch.setattr(machine, "_SECONDS_A_RATE", 0)


@pytest.fixture(scope="module")
def tokenizer():
    return PromptBuilder(inspect_model(tiny_model("llama"))).tokenizer


def test_ttft_in_process_and_through_http(capsys):
    with local_server(tiny_model("llama"), api_key="secret") as server:
        bench("ttft", *SMALL, "--url", server.url, "--api-key=secret", "--json")
        report = json.loads(capsys.readouterr().out)
        bench("ttft", *SMALL, "--url", f"{server.url}/v1", "--api-key=secret")
        assert "First token through HTTP" in capsys.readouterr().out
        with pytest.raises(OSError, match="answered 401"):
            bench("ttft", *SMALL, "--url", server.url, "--api-key=wrong")
    assert report["cached_tokens"] == 480
    assert isinstance(report["seconds"].pop("What HTTP adds")["Affix"], float)
    assert all(seconds > 0 for case in report["seconds"].values() for seconds in case.values())
    # One copy of three spans behind their head, and a few pages of each request's own.
    assert 3 * 10 + 4 * 4 <= report["batch_pages"] <= 3 * 11 + 4 * 5
    assert report["unshared_pages"] >= 4 * (480 + 64) / 16


@pytest.mark.slow
def test_speed_prints_the_table_and_draws_the_plot(capsys, tmp_path):
    plot = tmp_path / "first.png"
    bench("speed", *SMALL, "--no-http", "--plot", plot, "--contexts=64,1100,9000")
    printed = capsys.readouterr().out
    assert all(case in printed for case in ("First token", "Cold prefill", "Next token at batch 4"))
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_baseline_decodes_from_its_cache():
    with Engine(tiny_model("llama"), device="cpu", device_cache=1 << 20) as engine:
        baseline = Transformers(engine, ["float32"])
    seen = []
    baseline._model.register_forward_hook(lambda module, inputs, output: seen.append(output.logits))
    baseline.run([5, 6, 7], 1)
    whole = reference_model(tiny_model("llama"))(torch.tensor([[5, 6, 7, seen[0].argmax()]]))
    torch.testing.assert_close(torch.cat(seen, 1), whole.logits[:, 2:], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif("AFFIX_LLAMA_GGUF" not in os.environ, reason="needs llama.cpp and its weights")
def test_speed_beside_llama_cpp(capsys):
    peer = ["--llama-server", os.environ.get("AFFIX_LLAMA_SERVER", "llama-server")]
    peer += ["--gguf", os.environ["AFFIX_LLAMA_GGUF"]]
    real = ["--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--device-cache=128MiB"]
    bench("speed", *SMALL, "--span-tokens=64", *real, *peer, "--no-http", "--json")
    cases = json.loads(capsys.readouterr().out)["seconds"]
    for case in "Cold prefill", "First token", "Next token", "First token, reordered":
        assert any(name.startswith("llama.cpp") for name in cases[case])


def test_costs_writes_a_profile_for_the_simulator(tmp_path):
    bench("costs", "--tokens=200", "--output", tmp_path / "costs.json", "--folder", tmp_path)
    costs = Costs.load(tmp_path / "costs.json")
    assert costs.kv_bytes_per_token == 2 * 2 * 2 * 16 * 4
    assert "float32" in costs.source
    assert [path.name for path in tmp_path.iterdir()] == ["costs.json"]


def test_the_limit_counts_what_a_pass_must_do():
    spec = inspect_model(tiny_model("llama"))
    model = reference_model(tiny_model("llama"))
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    arithmetic = Limits(Machine("", flops=1, bandwidth=lambda: 1e30), spec, 512)
    assert arithmetic.seconds(99, 1, requests=3) == 3 * 2 * (weights + 2 * 2 * 64 * 100)
    traffic = Limits(Machine("", flops=1e30, bandwidth=lambda: 1), spec, 512)
    assert traffic.seconds(99, 1, requests=3) == 4 * weights + 512 * 102


def test_documents_have_exact_lengths_new_orders_and_new_questions(tokenizer, tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"Größe {n}: 東京\r\n" for n in range(2000)), encoding="utf-16")
    documents = Documents(tokenizer, path, 3, 100, 32)
    prompts = [[part.text for part in documents.prompt()] for _ in range(20)]
    for before, prompt in itertools.pairwise(prompts):
        assert [len(text.encode()) for text in prompt] == [100, 100, 100, 32]
        assert prompt[:3] != before[:3]
        assert sorted(prompt[:3]) == sorted(documents.texts)
    assert len({prompt[3] for prompt in prompts}) == 20


def test_mistakes_are_named(tmp_path):
    short = tmp_path / "short.txt"
    short.write_text("Too short.")
    for options, message in [
        (["ttft", *SMALL, "--text", short], "has 10 tokens"),
        (["ttft", "--spans=9"], "needs 9328 positions"),
        (["speed", "--llama-server=sh"], "go together"),
        (["speed", "--llama-server=sh", "--gguf", tmp_path / "absent"], "not a file"),
        (["speed", "--plot", tmp_path / "absent" / "plot.png"], "folder that exists"),
    ]:
        with pytest.raises(ValueError, match=message):
            bench(*options)
    with pytest.raises(ValueError, match="causal model"):
        bench("ttft", model="modernbert")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(OSError, match=url):
            bench("ttft", *SMALL, "--url", url)
