"""Servers that start, stop and die, each on a private Ray cluster."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from affix.cluster.launch.ray_local import kill_trees
from support.http_calls import sources
from support.server import Server, titled, with_spans
from support.tiny_models import tiny_model
from support.waiting import wait_for

DOCUMENT = "Bicycles board first and leave last. " * 30


@pytest.mark.slow
def test_a_diffusion_fixture_matches_through_ray_and_sigterm_leaves_nothing():
    expected = json.loads((tiny_model("dream") / "expected.json").read_text())
    with Server(tiny_model("dream"), host_cache=0, disk_cache=0) as server:
        for prompt in expected["prompts"]:
            for case in prompt["cases"]:
                answer = server.complete(
                    prompt["prompt_ids"],
                    max_tokens=expected["gen_length"],
                    block_length=case["block_length"],
                    diffusion_cache=case["mode"],
                    ignore_eos=True,
                    return_token_ids=True,
                )
                assert answer["choices"][0]["token_ids"] == case["output_ids"]
        assert server.stop(signal.SIGTERM) == 0
        assert not server.processes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "awaited"),
    [(signal.SIGINT, "raylet"), (signal.SIGTERM, "ServeReplica")],
    ids=["ctrl-c while Ray starts", "sigterm while the model loads"],
)
def test_a_signal_during_start_up_leaves_nothing(signal_number, awaited):
    def has_started():
        time.sleep(0.1)
        return titled(awaited, server.processes())

    with closing(Server(tiny_model("llama"))) as server:
        wait_for(has_started, 200)
        assert server.stop(signal_number) == 130
        assert not server.processes()
        assert "Traceback" not in server.log and "Serving" not in server.log


@pytest.mark.slow
def test_what_only_a_replica_can_find_is_still_said_in_one_line():
    with closing(Server(tiny_model("llama"), device_cache="1KiB")) as server:
        server.wait_for_log("Loading")
        server.processes()
        assert server.process.wait(250) == 1
        (line,) = [line for line in server.log.splitlines() if not line.startswith("[")]
        assert "device cache" in line and "too small" in line
        assert not server.processes()


@pytest.mark.slow
def test_writes_and_spills_survive_kill_9_of_everything(tmp_path):
    schema = f'<schema name="s"><module name="m">{DOCUMENT}</module></schema>'
    prompt = '<prompt schema="s"><m/>Why?</prompt>'
    with Server(tiny_model("llama"), state_dir=tmp_path) as server:
        before = server.complete(with_spans(DOCUMENT))
        wait_for(lambda: all(tier["entries"] for tier in server.cluster()["tiers"]))
        server.http.put("/v1/schemas/s", content=schema).raise_for_status()
        asked = {"model": server.cluster()["model"]["id"], "input": "Hi", "max_output_tokens": 2}
        first = server.openai.responses.create(**asked)
        kill_trees(server.processes())
    with Server(tiny_model("llama"), state_dir=tmp_path) as server:
        after = server.complete(with_spans(DOCUMENT))
        assert (sources(after), after["choices"]) == (["disk"], before["choices"])
        assert server.complete(prompt, prompt_format="pml")["affix"]["spans"]
        later = server.openai.responses.create(**asked, previous_response_id=first.id)
        assert later.usage.input_tokens > first.usage.input_tokens
        server.stop(signal.SIGKILL)  # The command alone: Ray must follow it.
        # But for Ray's two node agents, which first try to report the death.
        wait_for(lambda: (left := server.processes()) == titled("Agent", left))


@pytest.mark.slow
def test_the_demo_answers_with_and_without_reuse(tmp_path):
    model = tiny_model("llama", max_position_embeddings=8192)
    command = [sys.executable, "-m", "affix.cluster", "demo", str(model)]
    output = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    counts = re.findall(r"([\d,]+) of ([\d,]+) prompt tokens", output.stdout)
    shares = [int(part.replace(",", "")) / int(all.replace(",", "")) for part, all in counts]
    assert shares[::2] == [0, 0] and min(shares[1::2]) > 0.9


@pytest.mark.slow
def test_a_server_set_up_by_a_file_logs_only_json_and_stops_without_a_warning(tmp_path):
    (config := tmp_path / "affix.yaml").write_text("log-format: json\ntensor-parallel-size: 2\n")
    with Server(tiny_model("llama"), config=config) as server:
        usage = server.complete(with_spans(DOCUMENT))["usage"]
        assert server.stop() == 0
        lines = [json.loads(line) for line in server.log.splitlines()]
        assert {line["level"] for line in lines} == {"info"}
        assert any("ranks: 2" in line["message"] for line in lines)
        [request] = [line for line in lines if line.get("route") == "/v1/completions"]
        assert (request["status"], request["prompt_tokens"]) == (200, usage["prompt_tokens"])
