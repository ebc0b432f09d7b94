"""Pins the Affix that is installed, as `tests/fixtures/releases/COMMIT/`. At a release, run

    PYTHONPATH=tests .venv/bin/python -m release.pin COMMIT

It starts `affix serve` and Redis, on loopback. A pinned release is never written again.
"""

import contextlib
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import redis

from affix.policies.simulator import read_trace
from release import snapshots, usage
from release.model import write_model
from support.redis_server import RedisServer
from support.server import Server

_OPERATOR, _ = usage.KEYS
# Far more than float32 results differ between processors.
_CLEAR_LEAD = 0.01


def main(commit):
    destination = snapshots.FOLDER / commit
    if destination.exists():
        sys.exit(f"{destination} is pinned already")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        scratch = Path(scratch)
        model, pinned = write_model(scratch / "model"), scratch / "pinned"
        snapshots.write(pinned / "keys.json", usage.KEYS)
        _pin_kv(model, pinned / "kv")
        _pin_journal(model, scratch / "evaluation", pinned / "eval")
        _pin_costs(pinned / "costs.json")
        _pin_sqlite_and_trace(model, scratch / "state", pinned)
        _pin_redis(model, scratch, pinned)
        shutil.copytree(pinned, destination)
    print(f"Pinned in {destination}.")


def _pin_kv(model, folder):
    expected = {}
    for case, (dtype, *_) in usage.KV_CASES.items():
        computed = usage.generate_over_disk(model, folder, case)
        loaded = usage.generate_over_disk(model, folder, case)
        expected[case] = {"report": snapshots.plain(loaded.report)}
        if dtype == "float32":  # What 16-bit types generate depends on the processor.
            leads = [step.top[0][1] - step.top[1][1] for step in computed.logprobs]
            assert min(leads) > _CLEAR_LEAD, f"{case} has a near tie: change its prompt"
            logprobs = [round(step.logprob, 5) for step in computed.logprobs]
            expected[case] |= {"tokens": computed.tokens, "logprobs": logprobs}
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".arrow":
            path.unlink()
    snapshots.write(folder.with_suffix(".json"), expected)


def _pin_journal(model, scratch, folder):
    results = usage.evaluate(model, scratch)
    snapshots.write(folder / "results.json", results)
    shutil.copy(scratch / "eval/journal.jsonl", folder)


def _pin_costs(path):
    options = ("--device", "cpu", "--dtype", "float32", "--device-cache", "1MiB", "--tokens", 64)
    usage.run("bench", "costs", "--model", "model", "--output", path, *options)


def _serve(model, pinned, **options):
    options |= {"api_key": _OPERATOR, "keys_file": pinned / "keys.json", "response_ttl": 1e10}
    return Server(model, served_model_name="tiny", **options)


def _pin_sqlite_and_trace(model, state, pinned):
    trace = pinned / "trace.jsonl"
    with _serve(model, pinned, state_dir=state, record_trace=trace) as server:
        usage.declare(server.http)
        snapshots.write(pinned / "sqlite/answers.json", usage.declarations(server.http))
        snapshots.write(pinned / "sqlite/responses.json", usage.converse(server.http))
        server.complete(usage.PML_PROMPT, prompt_format="pml", span_encoding=usage.SPAN_ENCODING)
        for cache in (True, True, False):
            server.complete(usage.NOTICE, max_tokens=16, ignore_eos=True, cache=cache)
    snapshots.write(pinned / "trace.json", snapshots.plain(read_trace(trace)))
    # Closing the last connection moves the write-ahead log into the one file.
    with contextlib.closing(sqlite3.connect(state / "registry/affix.sqlite3")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copytree(state / "registry", pinned / "sqlite/registry")


def _pin_redis(model, scratch, pinned):
    options = {"state_dir": scratch / "other-state"}
    with (
        RedisServer(scratch) as store,
        redis.Redis.from_url(store.url, decode_responses=True) as client,
        _serve(model, pinned, redis_url=store.url, **options) as server,
    ):
        usage.declare(server.http)
        snapshots.write(pinned / "redis/answers.json", usage.declarations(server.http))
        snapshots.write(pinned / "redis/responses.json", usage.converse(server.http))
        readers = {
            "hash": client.hgetall,
            "list": lambda name: client.lrange(name, 0, -1),
            "zset": lambda name: dict(client.zrange(name, 0, -1, withscores=True)),
        }
        lasting = [name for name in sorted(client.keys()) if not 0 < client.ttl(name) < 1e6]
        for kind, file in usage.REDIS_FILES.items():
            values = {name: readers[kind](name) for name in lasting if client.type(name) == kind}
            snapshots.write(pinned / "redis" / file, values)


if __name__ == "__main__":
    main(*sys.argv[1:])
