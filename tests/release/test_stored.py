"""What users stored with a release opens whole."""

import contextlib
import json
import shutil

import pytest
import redis

from affix.actors.registry import open_registry
from affix.policies.routing import FleetView
from affix.policies.simulator import read_trace
from release import snapshots, usage
from release.snapshots import losses
from support.local_server import local_server
from support.redis_server import RedisServer

NOTICE_ID = "1337a53271c3fbf3f4fd7fb1093ba010"


@pytest.fixture(params=["sqlite", "redis"])
def stored(request, release, tmp_path):
    """The release's registry, opened, and what the release's API said was in it."""
    folder = release / request.param
    with contextlib.ExitStack() as stack:
        url = None
        if request.param == "redis":
            url = stack.enter_context(RedisServer(tmp_path)).url
            with redis.Redis.from_url(url) as client:
                for name, fields in snapshots.read(folder / "hashes.json").items():
                    client.hset(name, mapping=fields)
        else:
            shutil.copytree(folder / "registry", tmp_path / "registry")
        registry = stack.enter_context(contextlib.closing(open_registry(tmp_path, url)))
        yield registry, snapshots.read(folder / "answers.json")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.arrow")}


def test_a_registry_keeps_its_rows_and_their_pins(stored):
    registry, _ = stored
    rows = registry.read(list(registry.versions()[1]))

    assert sorted((r.tenant, r.kind, r.name, r.text, r.pinned_salts) for r in rows) == [
        ("", "schema", "trips", usage.SCHEMA, ()),
        ("", "span", NOTICE_ID, usage.NOTICE, ()),
        ("ferry line", "schema", "trips", usage.SCHEMA, ("",)),
        ("ferry line", "span", NOTICE_ID, usage.NOTICE, ("salt", "pepper")),
    ]


def test_a_registry_and_a_keys_file_serve_as_they_did(stored, release, model):
    registry, answers = stored
    headers = usage.bearer(next(iter(usage.KEYS)))
    prompts = [
        {"prompt": usage.PML_PROMPT, "prompt_format": "pml"},
        {"prompt": [{"type": "span", "id": NOTICE_ID}, {"type": "text", "text": "When?"}]},
    ]
    options = {"max_tokens": 1, "span_encoding": usage.SPAN_ENCODING}
    with local_server(model, registry=registry, keys_file=release / "keys.json") as server:

        def post(route, **body):
            return server.http.post(route, json=body, headers=headers).raise_for_status().json()

        assert losses(answers, usage.declarations(server.http)) == []
        by_schema, by_id = (
            {span["id"] for span in post("/v1/completions", **options, **p)["affix"]["spans"]}
            for p in prompts
        )
        assert len(by_schema) == 2 and by_schema < set(answers["schemas of ''"][0]["spans"])
        assert by_id == {NOTICE_ID}
        assert post("/v1/spans", text="It takes new rows.")["tokens"] == 18


@pytest.mark.parametrize("case", usage.KV_CASES)
def test_kv_on_disk_is_hit_and_gives_the_same_answer(case, release, model, tmp_path):
    expected = snapshots.read(release / "kv.json").get(case) or pytest.skip("a later case")
    folder = shutil.copytree(release / "kv", tmp_path / "kv")

    output, disk = usage.generate_over_disk(model, folder, case)

    assert losses(expected["report"], snapshots.plain(output.report)) == []
    assert output.report.prefix_tokens == 32
    assert {span.source for span in output.report.spans} <= {"disk"}
    assert (disk.hits, disk.errors) == (2 + len(output.report.spans), 0)
    assert contents(folder).items() >= contents(release / "kv").items()
    if "tokens" in expected:
        assert output.tokens == expected["tokens"]
        logprobs = [step.logprob for step in output.logprobs]
        assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


def test_a_recorded_trace_reads_as_it_did(release):
    trace = read_trace(release / "trace.jsonl")

    assert losses(snapshots.read(release / "trace.json"), snapshots.plain(trace)) == []
    answered = [call for call in trace.calls if call.output_tokens]
    assert [(call.chain, call.query) for call in answered[1:]] == [(2, True), (2, True), (0, False)]


def test_a_cost_profile_keeps_every_figure(release):
    profile = snapshots.read(release / "costs.json")
    del profile["format"], profile["version"]

    costs = FleetView([]).costs.load(release / "costs.json")

    assert len(profile) >= 8
    assert losses(profile, snapshots.plain(costs)) == []


def test_the_simulator_replays_the_trace_at_the_profiles_costs(release):
    trace, costs = release / "trace.jsonl", release / "costs.json"

    printed = usage.run("simulate", trace, "--costs", costs, "--policy", "lru", "--json")

    [result] = json.loads(printed)
    assert result["cost_profile"] == snapshots.read(costs)["source"]
    assert result["hits"] > 0


def test_an_evaluation_resumes_from_its_journal(release, model, tmp_path):
    journal = shutil.copytree(release / "eval", tmp_path / "eval") / "journal.jsonl"
    before = snapshots.read(release / "eval/results.json")

    after = usage.evaluate(model, tmp_path)

    # Whatever is measured again is appended.
    assert journal.read_bytes() == (release / "eval/journal.jsonl").read_bytes()
    assert after.keys() >= before.keys()
    assert losses(before["results"], after["results"]) == []
