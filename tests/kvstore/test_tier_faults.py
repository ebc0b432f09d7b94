"""The lower tiers under a real engine: what goes wrong costs time, never an answer."""

import json
import os
import random
import shutil
import threading
import time
from contextlib import ExitStack, closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine import Engine, Reuse
from affix.kvstore import threads
from affix.kvstore.status import Place
from affix.kvstore.tiers import folder as kv_folder
from affix.kvstore.tiers.store import LocalStore, Memory
from affix.kvstore.transfer import transfers
from support.engines import assert_idle, empty_engine, new_engine, request, span, text
from support.kv import tier_state
from support.tiny_models import tiny_model

ROOMY = 1 << 28
PARTS = (span(1, 100), text(2, 9))


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(host=0, disk=0, pages=512, always_load=False, **options):
            store = stack.enter_context(closing(LocalStore(host, disk, tmp_path, "lru", **options)))
            engine = new_engine(pages=pages, store=store, eviction="lru", always_load=always_load)
            return stack.enter_context(engine), store

        yield start


def source(engine, reuse=None):
    """Where the span came from, having checked the answer."""
    output = engine.generate(request(*PARTS, reuse=reuse))
    assert output.tokens == empty_engine().generate(request(*PARTS)).tokens
    return output.report.spans[0].source


def test_twenty_spans_churn_through_tiny_tiers_under_load(start):
    span_bytes = 50 * empty_engine().info.kv_bytes_per_token
    engine, store = start(host=4 * span_bytes, disk=12 * span_bytes, pages=32)
    spans, choices = [span(number, 30 + 2 * number) for number in range(20)], random.Random(0)
    prompts = [(*choices.sample(spans, 2), text(number, 20)) for number in range(80)]
    expected = empty_engine().generate_all([request(*parts, logprobs=0) for parts in prompts])
    outputs = []
    for first in range(0, 80, 8):
        outputs += engine.generate_all(
            [request(*p, logprobs=0) for p in prompts[first : first + 8]]
        )
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.tokens == wanted.tokens
        assert [each.logprob for each in output.logprobs] == pytest.approx(
            [each.logprob for each in wanted.logprobs], abs=1e-4
        )
    engine.close()
    assert_idle(engine)
    for state in store.state():
        assert state.hits and state.evictions and not state.errors


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_restored_kv_gives_the_same_logits_bit_for_bit(start, tier):
    engine, _ = start(**{tier: ROOMY})
    engine.warm(PARTS[:1])
    resident = engine.logits(request(*PARTS))
    engine.clear()
    engine._executor.pool.kv.fill_(torch.nan)
    assert torch.equal(engine.logits(request(*PARTS)), resident)
    assert engine.stats().counters.hit_tokens[tier] == 100


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_an_evicted_prefix_comes_back(start, tier):
    engine, _ = start(**{tier: ROOMY}, pages=12)
    first = engine.generate(request(text(1, 130)))
    engine.generate(request(text(2, 170)))
    engine._transfers.flush()
    again = engine.generate(request(text(1, 130)))
    assert (again.tokens, again.report.cached_tokens) == (first.tokens, 128)
    assert engine.stats().counters.hit_tokens[tier] >= 112


def test_clear_waits_for_evicted_pages_to_reach_a_slow_disk(tmp_path):
    class Slow(LocalStore):
        def put(self, blocks):
            time.sleep(0.3)
            super().put(blocks)

    with closing(Slow(0, ROOMY, tmp_path)) as store, new_engine(pages=12, store=store) as engine:
        engine.generate(request(text(1, 130)))
        engine.generate(request(text(2, 180)))
        engine.clear()
        engine.generate(request(text(1, 130)))
        assert engine.stats().counters.hit_tokens == {"disk": 128}


@pytest.mark.parametrize(("always_load", "expected"), [(False, "computed"), (True, "disk")])
def test_a_tier_slower_than_computing_is_used_only_on_demand(start, always_load, expected):
    engine, _ = start(disk=ROOMY, always_load=always_load)
    engine.warm(PARTS[:1])
    engine.clear()
    for _ in range(3):
        engine._transfers.costs.record(Place("disk").route, size=1, seconds=60)
    assert source(engine) == expected


def alter(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2), alter],
    ids=["deleted", "truncated", "altered"],
)
def test_a_damaged_file_is_recomputed_counted_and_replaced(start, tmp_path, damage):
    engine, store = start(disk=ROOMY)
    engine.warm(PARTS[:1])
    engine.clear()
    damage(next(tmp_path.rglob("*.arrow")))
    assert source(engine) == "computed"
    assert tier_state(store, "disk").errors == 1
    engine.clear()
    assert source(engine) == "disk"


@pytest.mark.parametrize(("disk", "fallback"), [(0, "computed"), (ROOMY, "disk")])
def test_a_lost_host_object_is_counted(start, disk, fallback):
    class Forgetful(Memory):
        def open(self, handle):
            return None

    engine, store = start(host=ROOMY, disk=disk, memory=Forgetful())
    engine.warm(PARTS[:1])
    engine.clear()
    assert source(engine) == fallback
    assert tier_state(store, "host").errors == 1


def test_a_full_disk_is_counted_and_recovered_from(start, tmp_path, monkeypatch):
    engine, store = start(disk=ROOMY)
    with monkeypatch.context() as patch:
        patch.setattr(kv_folder, "_SPARE_BYTES", shutil.disk_usage(tmp_path).total)
        assert source(engine) == "computed"
        engine.clear()
    assert (tier_state(store, "disk").errors, list(tmp_path.rglob("*.*"))) == (1, [])
    assert source(engine) == "computed"
    engine.clear()
    assert source(engine) == "disk"


@pytest.fixture
def stall(monkeypatch):
    """Puts a pipe in a file's place, where opening it blocks until the test is over."""
    monkeypatch.setattr(threads, "REST_SECONDS", 0)
    ends = []

    def stall(store, path):
        monkeypatch.setattr(store.folder.deadline, "_seconds", 1)
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        ends.append(path.parents[2] / f"pipe-{len(ends)}")
        os.link(path, ends[-1])

    yield stall
    for end in ends:
        os.close(os.open(end, os.O_RDWR))


def test_a_read_that_never_returns_is_recomputed_and_shown(start, tmp_path, stall, monkeypatch):
    engine, store = start(disk=ROOMY)
    engine.warm(PARTS[:1])
    engine.clear()
    stall(store, next(tmp_path.rglob("*.arrow")))
    monkeypatch.setattr(threads, "REST_SECONDS", 600)
    assert source(engine) == "computed"
    engine.clear()
    assert tier_state(store, "disk").failing and tier_state(store, "disk").errors

    store.folder.deadline._resting_until = 0
    assert source(engine) == "computed"
    engine.clear()
    assert source(engine) == "disk"
    assert not tier_state(store, "disk").failing


def test_a_write_that_never_returns_holds_up_no_warming(start, tmp_path, stall):
    engine, store = start(disk=ROOMY)
    engine.warm(PARTS[:1])
    path = next(tmp_path.rglob("*.arrow"))
    engine.drop([PARTS[0].span_id])
    engine.clear()
    stall(store, path.with_suffix(".partial"))
    engine.warm(PARTS[:1])
    state = tier_state(store, "disk")
    assert (state.failing, state.errors, state.entries, state.used_bytes) == (True, 1, 0, 0)
    engine.warm(PARTS[:1])
    engine.clear()
    assert source(engine) == "disk"


def test_a_store_that_hangs_is_given_up(start, monkeypatch):
    class Hanging(Memory):
        def open(self, handle):
            released.wait(120)

    released = threading.Event()
    monkeypatch.setattr(transfers, "_LOAD_SECONDS", 0.1)
    engine, _ = start(host=ROOMY, memory=Hanging())
    engine.warm(PARTS[:1])
    engine.clear()
    assert source(engine) == "computed"
    released.set()


def other_weights(model):
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, model / "model.safetensors")


def other_tokenizer(model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("change", "dtype", "expected"),
    [
        (None, "float32", "disk"),
        (None, "bfloat16", "computed"),
        (other_weights, "float32", "computed"),
        (other_tokenizer, "float32", "computed"),
    ],
)
def test_a_restart_hits_only_with_the_same_model(tmp_path, change, dtype, expected):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")

    def run(dtype):
        with (
            closing(LocalStore(ROOMY, ROOMY, tmp_path / "kv")) as store,
            Engine(model, dtype=dtype, device_cache=1 << 20, store=store) as engine,
        ):
            return engine.generate(request(*PARTS)).report.spans[0].source

    assert run("float32") == "computed"
    if change:
        change(model)
    assert run(dtype) == expected


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
@pytest.mark.parametrize(
    "other", [Reuse(salt="theirs"), Reuse(salt="mine", tenant="them"), Reuse()]
)
def test_salts_share_nothing_in_any_tier(start, tier, other):
    engine, _ = start(**{} if tier == "device" else {tier: ROOMY})
    engine.warm(PARTS[:1], Reuse(salt="mine"))
    if tier != "device":
        engine.clear()
    assert source(engine, other) == "computed"
    assert source(engine, Reuse(salt="mine")) == tier
