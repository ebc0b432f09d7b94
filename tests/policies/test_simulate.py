import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from affix.cluster.cli import main
from affix.policies import Entry
from affix.policies.cache import LRU
from affix.policies.costs import Costs
from affix.policies.simulator import Case, generate, replay
from affix.policies.simulator.trace import RecordedTimes, Trace, TraceRequest, chain

SMALL = ["rag:documents=40", "--requests", "200"]
# A token takes 1 ms to compute, 0.1 ms to load from the host, and 0.5 ms from the disk.
COSTS = Costs(
    kv_bytes_per_token=1000,
    request_seconds=0,
    prefill_seconds_per_token=1e-3,
    host_bytes_per_second=1e7,
    disk_bytes_per_second=2e6,
)


def spans(*requests, time=None):
    calls = [TraceRequest(time, tuple(Entry(key, 1, 100) for key in keys)) for keys in requests]
    return Trace(calls, block_tokens=100)


def test_a_block_is_usable_only_if_all_before_it_hit():
    calls = [TraceRequest(None, tuple(chain(keys, 10)), len(keys)) for keys in ("bc", "abc")]
    result = replay(Trace(calls), Case("lru", 10))
    assert (result["hits"], result["usable_token_hits"]) == (2, 0)


@pytest.mark.parametrize(("sharing", "host", "remote"), [(1, 1, 1), (2, 2, 0)])
def test_another_nodes_tier_serves_a_span_until_it_is_evicted_there(sharing, host, remote):
    # In turn: the first replica gets a, b, a and c, and the second a, and then x, y and b.
    trace = spans("a", "a", "b", "x", "a", "y", "c", "b")
    fleet = {"replicas": 2, "replicas_per_node": sharing, "routing": "round-robin"}
    result = replay(trace, Case("lru", 1, 1 + sharing, **fleet), COSTS)
    assert (result["host_hits"], result["remote_hits"]) == (host, remote)


def test_engine_admission_keeps_the_head_of_a_chain():
    calls = [TraceRequest(None, tuple(chain(keys, 10)), len(keys)) for keys in ("abc", "x", "abc")]
    usable = [
        replay(Trace(calls), Case("fifo", 3, admission=admission))["usable_token_hits"]
        for admission in ("classic", "engine")
    ]
    assert usable == [0, 20]


@pytest.mark.parametrize(("time", "hits"), [(5, 1), (7, 0)])
def test_an_answer_evicts_only_when_it_grows(time, hits):
    older, newer = spans("a", "b", time=0).calls
    # A token a second, so its first page is full at 6.
    answer = TraceRequest(1, (), other_tokens=5, output_tokens=11, measured=RecordedTimes(0, 0, 10))
    trace = Trace([older, newer, answer, older._replace(time=time)], block_tokens=10)
    assert replay(trace, Case("lru", 3, admission="engine"))["hits"] == hits


def test_a_policy_has_an_answers_pages_before_it_sees_the_next_turn(monkeypatch):
    seen = []
    monkeypatch.setattr(LRU, "observe", lambda self, entries: seen.append(list(self._queue)))
    question, answer = chain("qa", 10)
    calls = [
        TraceRequest(0, (question,), 1, 5, 10, (answer,)),
        TraceRequest(9, (question, answer), 2),
    ]
    replay(Trace(calls, block_tokens=10), Case("lru", 9, admission="engine"))
    assert seen == [[], ["a", "q"]]


def test_prefix_only_reuse_misses_reordered_spans():
    trace = spans("abc", "cab", "abd")
    assert [replay(trace, Case("lru", 9, reuse=reuse))["hits"] for reuse in ("any", "prefix")] == [
        5,
        2,
    ]


def test_tiers_bytes_and_latency_by_hand():
    result = replay(spans(*"abbaca", "b"), Case("lru", 1, 2, 9), COSTS)
    assert [result[f"{tier}_hits"] for tier in ("device", "host", "disk")] == [1, 2, 1]
    # Three spans written to two tiers, three loads, and one promotion.
    assert result["bytes_moved"] == 10 * 100 * 1000
    # In order: 0, 10, 10, 50, 100, 100 and 100 ms.
    assert result["modelled_ttft_p50_ms"] == pytest.approx(50)
    assert result["modelled_ttft_p99_ms"] == pytest.approx(100)


def test_requests_queue_and_more_replicas_shorten_the_queue():
    trace = spans(*"abcd", time=0.0)
    waits = [replay(trace, Case("lru", 4, replicas=n), COSTS) for n in (1, 2, 1000)]
    assert [wait["modelled_ttft_p99_ms"] for wait in waits] == pytest.approx([400, 200, 100])


def test_json_files_and_plot_agree(tmp_path, capsys):
    options = ["simulate", *SMALL, "--policy", "lru,S3-FIFO", "--capacity", "10,20%,2GiB", "--json"]
    assert main([*options, "--output", str(tmp_path / "new/out.csv")]) == 0
    results = json.loads(capsys.readouterr().out)
    trace = generate(SMALL[0], 200)
    capacities = 10, round(trace.footprint / 5), 32
    assert results == [replay(trace, Case(p, c)) for p in ("lru", "S3-FIFO") for c in capacities]
    with (tmp_path / "new/out.csv").open() as file:
        assert [int(row["hits"]) for row in csv.DictReader(file)] == [r["hits"] for r in results]
    main([*options, "--output", f"{tmp_path}/out.parquet", "--plot", f"{tmp_path}/plot.svg"])
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == results
    assert "S3-FIFO" in (tmp_path / "plot.svg").read_text()


def test_the_table_labels_modelled_figures_with_their_profile(tmp_path, capsys):
    Costs(source="my machine").save(tmp_path / "costs.json")
    main(["simulate", *SMALL, "--replicas", "1,2", "--costs", str(tmp_path / "costs.json")])
    table = capsys.readouterr().out
    assert "replicas" in table and "* Modelled time to first token. Costs: my machine" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["absent.jsonl"], "neither a file nor a generator"),
        ([*SMALL, "--capacity", "1,000"], "commas separate values"),
        ([*SMALL, "--capacity", "0"], "expected 1 or more blocks"),
        ([*SMALL, "--routing", "fastest"], "unknown routing policy"),
        ([*SMALL, "--output", "out.xlsx"], "must end in .json or .csv or .parquet"),
        ([*SMALL, "--costs", "costs.json"], "costs.json: its version is 9"),
        (["costs.json", "--output", "costs.json"], "would overwrite the trace"),
    ],
)
def test_mistakes_get_one_line(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("costs.json").write_text('{"format": "affix-costs", "version": 9}')
    assert main(["simulate", *options]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.fixture
def with_the_documented_policy(tmp_path):
    """Runs the command where the manual's example has been saved, and lists heavy imports."""
    manual = (Path(__file__).parents[2] / "docs/policies.md").read_text()
    (tmp_path / "my_module.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    program = (
        "import sys; from affix.cluster.cli import main; code = main(); "
        "print({'torch', 'ray'} & set(sys.modules), file=sys.stderr); sys.exit(code)"
    )

    def run(*options):
        command = [sys.executable, "-P", "-c", program, "simulate", *SMALL, "--json", *options]
        command += ["--policy", "lru,my_module:MyPolicy", "--capacity", "20"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr.splitlines()[-1]

    return run


def test_a_small_sweep_with_a_plugin_imports_neither_ray_nor_torch(with_the_documented_policy):
    (lru, mine), imported = with_the_documented_policy()
    assert mine["hits"] > lru["hits"]
    assert imported == "set()"


@pytest.mark.slow
def test_ray_tasks_give_the_same_results(with_the_documented_policy):
    results, imported = with_the_documented_policy("--ray", "always")
    assert "ray" in imported
    assert results == with_the_documented_policy()[0]
