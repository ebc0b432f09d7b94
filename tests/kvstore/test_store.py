"""The host and disk tiers, without an engine."""

import json
import os
import resource
import shutil
import time
import zlib
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from affix.kvstore import LocalStore
from affix.kvstore.shapes import KVShape
from affix.kvstore.status import PinError, Place, StoreError
from affix.kvstore.tiers import files
from support.kv import SHAPE, block_of, chain, is_intact, span, tier_state
from support.waiting import wait_for

HOST, DISK = Place("host"), Place("disk")
SIZE = 40 * SHAPE.bytes_per_token
ROOMY = 1 << 30


@pytest.fixture
def open_store(tmp_path):
    stores = []

    def open_store(host=0, disk=0):
        stores.append(LocalStore(host, disk, tmp_path, "lru"))
        return stores[-1]

    yield open_store
    for store in stores:
        store.close()


def put(store, *items):
    store.put([block_of(item) for item in items])


def kv_files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_spans_write_through_and_prefix_pages_sink(open_store):
    store = open_store(host=SIZE, disk=ROOMY)
    (page,) = chain("chat", 1)
    put(store, page)
    assert store.places(page.key) == [HOST]
    put(store, span("a"))
    assert store.places(span("a").key) == [HOST, DISK]
    assert store.places(page.key) == [DISK]
    assert is_intact(store.load([page.key], DISK)[0])


def test_a_disk_hit_moves_up_to_the_host(open_store):
    store = open_store(host=2 * SIZE, disk=ROOMY)
    put(store, span("a"), span("b"), span("c"))
    assert store.places(span("a").key) == [DISK]
    store.load([span("a").key], DISK)
    wait_for(lambda: HOST in store.places(span("a").key))
    assert is_intact(store.load([span("a").key], HOST)[0])


def test_budgets_hold_and_hits_guide_eviction(open_store, tmp_path):
    store = open_store(host=3 * SIZE, disk=5 * SIZE)
    for number in range(20):
        put(store, span(str(number)))
        store.load([span("0").key], HOST)
        assert sum(path.stat().st_size for path in kv_files(tmp_path)) <= 5 * SIZE
    host, disk = store.state()
    assert set(host.spans) == {"0", "18", "19"}
    assert (host.used_bytes, host.evictions, host.hits) == (3 * SIZE, 17, 20)
    assert disk.used_bytes == sum(path.stat().st_size for path in kv_files(tmp_path))


def test_an_item_too_large_for_the_host_goes_to_disk(open_store):
    store = open_store(host=SIZE, disk=4 * SIZE)
    put(store, span("small"), span("large", 80), span("huge", 400))
    assert [set(state.spans) for state in store.state()] == [{"small"}, {"small", "large"}]
    assert not store.wants(span("huge", 400), 10 * SIZE)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_file_is_plain_arrow_that_describes_its_tensor(open_store, tmp_path, dtype):
    block = block_of(span("a", 5, tenant="t"), KVShape(3, 2, 8, dtype))
    store = open_store(disk=ROOMY)
    store.put([block])
    (path,) = kv_files(tmp_path)
    table = pa.ipc.open_file(path).read_all()
    metadata = table.schema.metadata
    description = json.loads(metadata[b"affix.kv"])
    data = table["kv"].to_numpy().reshape(description["shape"])
    assert (metadata[b"affix.format"], description["dtype"]) == (b"3", dtype)
    assert np.array_equal(data.view(np.uint8), block.bytes())
    assert json.loads(metadata[b"affix.crc32"])[1:] == [zlib.crc32(data)]
    assert store.load([block.item.key], DISK)[0].item == block.item


def test_no_altered_byte_or_cut_gives_other_kv(open_store, tmp_path):
    item = span("a", 1)
    put(open_store(disk=ROOMY), item)
    (path,) = kv_files(tmp_path)
    good = path.read_bytes()
    altered = [good[:at] + bytes([good[at] ^ 0x41]) + good[at + 1 :] for at in range(len(good))]
    refused = 0
    for damaged in [*altered, *(good[:at] for at in range(0, len(good), 7))]:
        path.write_bytes(damaged)
        (block,) = files.read_blocks([path])
        assert block is None or (block.item == item and block.shape == SHAPE and is_intact(block))
        refused += block is None
    assert refused > len(good) / 2


def test_every_piece_of_a_large_file_is_checked(open_store, tmp_path):
    items = [span("large", 25_000), span("small")]
    store = open_store(disk=ROOMY)
    put(store, *items)
    with files.path_of(tmp_path / "0", items[0].key).open("r+b") as file:
        file.seek(9_000_000)
        file.write(b"damage")
    large, small = store.load([item.key for item in items], DISK)
    assert large is None and is_intact(small)
    assert (tier_state(store, "disk").errors, len(kv_files(tmp_path))) == (1, 1)


def test_a_restart_finds_files_and_clears_wreckage(open_store, tmp_path, monkeypatch):
    store = open_store(host=ROOMY, disk=ROOMY)
    pages = chain("chat", 3)
    put(store, span("a", tenant="t"), span("torn"), *pages)
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", 99)
        put(store, span("newer"))
    store.close()
    torn = files.path_of(tmp_path / "0", span("torn").key)
    os.truncate(torn, 100)
    torn.with_suffix(".partial").write_bytes(b"half")
    notes = torn.with_name("notes.arrow")
    notes.write_text("not ours")

    store = open_store(disk=ROOMY)
    state = tier_state(store, "disk")
    assert (state.entries, state.errors, state.spans) == (4, 2, {"a": 40})
    assert all(map(is_intact, store.load([page.key for page in pages], DISK)))
    store.drop(["a"], "t")
    assert len(kv_files(tmp_path)) == 4 and notes.exists()


def test_a_restart_with_a_smaller_budget_keeps_the_latest_used(open_store, tmp_path):
    with closing(open_store(disk=ROOMY)) as store:
        put(store, *map(span, "abcd"))
        for age, name in enumerate("abcd"):
            used_at = time.time() - 100 + age
            os.utime(files.path_of(tmp_path / "0", span(name).key), (used_at, used_at))
        store.load([span("a").key], DISK)
    assert set(tier_state(open_store(disk=3 * SIZE), "disk").spans) == {"a", "d"}
    assert len(kv_files(tmp_path)) == 2


def test_stores_that_share_a_folder_keep_apart(open_store):
    first, second = open_store(disk=ROOMY), open_store(disk=ROOMY)
    put(first, span("a"))
    put(second, span("a"))
    first.drop(["a"])
    assert is_intact(second.load([span("a").key], DISK)[0])


def test_a_write_that_fails_halfway_leaves_nothing(open_store, tmp_path):
    store = open_store(disk=ROOMY)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, limits[1]))
    try:
        put(store, span("a", 25_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    state = tier_state(store, "disk")
    assert (state.errors, state.used_bytes, kv_files(tmp_path)) == (1, 0, [])


def test_the_folder_may_be_deleted_while_in_use(open_store, tmp_path):
    store = open_store(disk=ROOMY)
    put(store, span("a"))
    shutil.rmtree(tmp_path / "0")
    assert store.load([span("a").key], DISK) == [None]
    put(store, span("a"))
    assert is_intact(store.load([span("a").key], DISK)[0])


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"disk cache in .*file"):
        LocalStore(0, ROOMY, tmp_path / "file")


def test_pins_hold_until_their_last_owner_lets_go(open_store):
    store = open_store(host=2 * SIZE)
    for owner in ("one", "two"):
        store.pin(owner, [span("a")], SHAPE.bytes_per_token)
    put(store, *map(span, "abcd"))
    store.pin("one", [], 0)
    put(store, *map(span, "ef"))
    assert set(tier_state(store, "host").spans) == {"a", "f"}
    store.pin("two", [], 0)
    put(store, *map(span, "gh"))
    assert set(tier_state(store, "host").spans) == {"g", "h"}


def test_a_pin_beyond_the_budget_changes_nothing(open_store):
    store = open_store(host=2 * SIZE)
    store.pin("one", [span("a")], SHAPE.bytes_per_token)
    store.pin("two", [span("b")], SHAPE.bytes_per_token)
    with pytest.raises(PinError, match="host cache"):
        store.pin("two", [span("c"), span("d")], SHAPE.bytes_per_token)
    put(store, *map(span, "abcd"))
    assert set(tier_state(store, "host").spans) == {"a", "b"}
    store.pin("two", [span("c")], SHAPE.bytes_per_token)
    assert tier_state(store, "host").pinned_bytes == SIZE


def test_a_pin_brings_a_span_up_from_disk(open_store):
    store = open_store(host=SIZE, disk=ROOMY)
    put(store, span("a"), span("b"))
    store.pin("one", [span("a")], SHAPE.bytes_per_token)
    wait_for(lambda: tier_state(store, "host").pinned_bytes == SIZE)


def test_drop_is_for_one_tenant_and_every_tier(open_store, tmp_path):
    store = open_store(host=ROOMY, disk=ROOMY)
    mine, theirs = span("a", tenant="me"), span("a", tenant="them")
    put(store, mine, theirs)
    store.drop(["a", "unknown"], "me")
    assert (store.places(mine.key), store.places(theirs.key)) == ([], [HOST, DISK])
    assert len(kv_files(tmp_path)) == 1
