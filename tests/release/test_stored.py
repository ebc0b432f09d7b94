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
from support.waiting import wait_for

OPERATOR, FERRY_LINE = usage.KEYS
NOTICE_ID = "1337a53271c3fbf3f4fd7fb1093ba010"


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def stored(request, release, model, tmp_path_factory):
    """A client of a server over the release's registry and keys file, and the release's answers."""
    folder, state = release / request.param, tmp_path_factory.mktemp("state")
    with contextlib.ExitStack() as stack:
        url = None
        if request.param == "redis":
            url = stack.enter_context(RedisServer(state)).url
            with redis.Redis.from_url(url) as client:
                writers = {
                    "hash": lambda name, fields: client.hset(name, mapping=fields),
                    "list": lambda name, items: client.rpush(name, *items),
                    "zset": client.zadd,
                }
                for kind, file in usage.REDIS_FILES.items():
                    for path in folder.glob(file):
                        for name, value in snapshots.read(path).items():
                            writers[kind](name, value)
        else:
            shutil.copytree(folder / "registry", state / "registry")
        registry = stack.enter_context(contextlib.closing(open_registry(state, url)))
        server = local_server(model, registry=registry, keys_file=release / "keys.json")
        yield stack.enter_context(server).http, folder


def post(http, route, key=OPERATOR, **body):
    return http.post(route, json=body, headers=usage.bearer(key)).raise_for_status().json()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.arrow")}


def test_a_registry_and_a_keys_file_serve_as_they_did(stored):
    http, folder = stored
    answers = snapshots.read(folder / "answers.json")
    prompts = [
        {"prompt": usage.PML_PROMPT, "prompt_format": "pml"},
        {"prompt": [{"type": "span", "id": NOTICE_ID}, {"type": "text", "text": "When?"}]},
    ]
    options = {"max_tokens": 1, "span_encoding": usage.SPAN_ENCODING}

    assert losses(answers, usage.declarations(http)) == []
    by_schema, by_id = (
        {span["id"] for span in post(http, "/v1/completions", **options, **p)["affix"]["spans"]}
        for p in prompts
    )
    assert len(by_schema) == 2 and by_schema < set(answers["schemas of ''"][0]["spans"])
    assert by_id == {NOTICE_ID}
    assert post(http, "/v1/spans", text="It takes new rows.")["tokens"] == 18


def test_a_span_stays_pinned_under_each_of_its_salts(stored):
    def tiers(salt):
        route = f"/v1/spans/{NOTICE_ID}?cache_salt={salt}"
        return stored[0].get(route, headers=usage.bearer(FERRY_LINE)).json()["resident"]

    wait_for(lambda: tiers("salt") and tiers("pepper"))
    assert tiers("another") == []


def test_a_collection_is_matched_and_warmed_with_its_settings(stored):
    http, folder = stored
    if "collections of ''" not in snapshots.read(folder / "answers.json"):
        pytest.skip("it had no collections")
    name, text = next(iter(usage.DOCUMENTS.items()))
    headers = usage.bearer(FERRY_LINE)
    http.patch("/v1/collections/island", json={"warm": True}, headers=headers).raise_for_status()

    body = {"prompt": f"Read: {text} When?", "max_tokens": 1, "cache_salt": "pepper"}
    report = post(http, "/v1/completions", FERRY_LINE, **body)["affix"]

    assert [(span["name"], span["source"]) for span in report["spans"]] == [(name, "device")]
    assert report["recomputed_tokens"] == -(-len(text.encode()) // 4)
    assert post(http, "/v1/completions", **body)["affix"]["spans"] == []


def test_stored_responses_are_read_and_continued(stored):
    http, folder = stored
    if not (folder / "responses.json").exists():
        pytest.skip("it stored no responses")
    chain, next_prompts = snapshots.read(folder / "responses.json").values()

    for response, tokens in zip(chain, next_prompts, strict=True):
        route = f"/v1/responses/{response['id']}"
        assert losses(response, http.get(route, headers=usage.bearer(FERRY_LINE)).json()) == []
        assert http.get(route, headers=usage.bearer(OPERATOR)).status_code == 404
        continued = usage.respond(http, "Why?", response["id"])
        assert continued["usage"]["input_tokens"] == tokens
        assert usage.respond(http, "Why?", continued["id"])["usage"]["input_tokens"] > tokens


@pytest.mark.parametrize("case", usage.KV_CASES)
def test_kv_on_disk_is_hit_and_gives_the_same_answer(case, release, model, tmp_path):
    expected = snapshots.read(release / "kv.json").get(case) or pytest.skip("a later case")
    folder = shutil.copytree(release / "kv", tmp_path / "kv", copy_function=shutil.copy)  # As new.

    output = usage.generate_over_disk(model, folder, case)

    assert losses(expected["report"], snapshots.plain(output.report)) == []
    assert output.report.prefix_tokens == 32
    assert {span.source for span in output.report.spans} <= {"disk"}
    assert contents(folder).items() >= contents(release / "kv").items()
    if "tokens" in expected:
        assert output.tokens == expected["tokens"]
        logprobs = [step.logprob for step in output.logprobs]
        assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


def test_a_recorded_trace_reads_as_it_did(release):
    trace = read_trace(release / "trace.jsonl")

    assert losses(snapshots.read(release / "trace.json"), snapshots.plain(trace)) == []
    answered = [call for call in trace.calls if call.output_tokens]
    assert [(call.chain, call.query) for call in answered[-3:]] == [
        (2, True),
        (2, True),
        (0, False),
    ]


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

    # Whatever is measured is appended, and only the shuffle is new.
    added = journal.read_bytes().removeprefix((release / "eval/journal.jsonl").read_bytes())
    assert all(b'"full attention, shuffled"' in line for line in added.splitlines() if line)
    assert after.keys() >= before.keys()
    older = [row for row in after["results"] if not row["setting"]["shuffled"]]
    assert losses(before["results"], older) == []
