"""Copies between pages and stores."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from affix.kvstore import LocalStore
from affix.kvstore.device.pool import KVPool
from affix.kvstore.shapes import KVShape
from affix.kvstore.status import Place, StoreError
from affix.kvstore.transfer.copier import DirectCopier, StagedCopier
from affix.kvstore.transfer.transfers import SAMPLE_LIFE_SECONDS, LoadCosts, Transfers
from support.kv import SHAPE, GatedStore, block_of, chain, span, tier_state

ROOMY = 1 << 30
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def make_pool(shape=SHAPE, device="cpu"):
    pool = KVPool(shape, 64, 16, torch.device(device))
    pool.kv.zero_()
    return pool


def slots(pages, tokens):
    return [page * 16 + offset for page in pages for offset in range(16)][:tokens]


def contents(pool, pages, tokens):
    return pool.kv.view(torch.uint8)[:, :, :, slots(pages, tokens)].cpu().numpy()


def fill(pool, item, pages):
    data = torch.tensor(block_of(item, pool.shape).bytes(), device=pool.kv.device)
    pool.kv.view(torch.uint8)[:, :, :, slots(pages, item.tokens)] = data


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("staged", "device"),
    [(False, "cpu"), (True, "cpu"), pytest.param(True, "cuda", marks=NEEDS_GPU)],
)
def test_copiers_move_exactly_an_items_slots(staged, device, dtype):
    pool = make_pool(KVShape(3, 2, 8, dtype), device)
    copier = StagedCopier(pool, 7 * pool.shape.bytes_per_token) if staged else DirectCopier(pool)
    item, pages = span("a", 70), [9, 10, 3, 40, 41]
    data = block_of(item, pool.shape).bytes()
    copier.write([(data, pages)])()
    assert np.array_equal(contents(pool, pages, 70), data)
    assert pool.kv.view(torch.uint8).count_nonzero() == np.count_nonzero(data)
    assert np.array_equal(copier.read(pages, 70)(), data)
    snapshot = copier.snapshot(pages, 70)
    pool.kv.zero_()
    assert np.array_equal(snapshot(), data)


def test_spans_churned_through_tiny_tiers_come_back_byte_for_byte(tmp_path):
    """Four engines' worth of threads share one store."""
    items = [span(str(number), 20 + 3 * number) for number in range(20)]
    store = LocalStore(200 * SHAPE.bytes_per_token, 700 * SHAPE.bytes_per_token, tmp_path)

    def churn(seed):
        choices, pool, tiers = random.Random(seed), make_pool(), set()
        with closing(Transfers(pool, store)) as transfers:
            for item in choices.choices(items, k=100):
                pages = choices.sample(range(64), -(-item.tokens // 16))
                if found := transfers.fetch([item], None).result().get(item.key):
                    assert transfers.restore([(found, pages)]).result()
                    assert np.array_equal(
                        contents(pool, pages, item.tokens), block_of(item).bytes()
                    )
                    tiers.add(found.tier)
                    continue
                fill(pool, item, pages)
                if choices.random() < 0.5:
                    transfers.write_through([(item, pages)]).stored.result()
                else:
                    transfers.spill([(item, pages)])
                pool.kv.zero_()
        return tiers

    with closing(store), ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(churn, range(4))) == {"host", "disk"}
        for state in store.state():
            assert state.evictions and not state.errors
            assert state.used_bytes <= state.capacity_bytes


def test_a_prefix_stops_at_its_first_missing_page():
    store, pages = LocalStore(ROOMY), chain("chat", 5)
    store.put([block_of(item) for item in (*pages[:2], *pages[3:], span("a"))])
    with closing(Transfers(make_pool(), store)) as transfers:
        found = transfers.fetch([*pages, span("missing"), span("a")], None).result()
    assert list(found) == [pages[0].key, pages[1].key, span("a").key]
    assert tier_state(store, "host").hits == 3


def test_a_stalled_store_blocks_nothing_and_the_backlog_keeps_a_chains_start():
    store, pool, pages = GatedStore(), make_pool(), chain("chat", 10)
    transfers = Transfers(pool, store, backlog_bytes=4 * 16 * SHAPE.bytes_per_token)
    for item in reversed(pages):
        fill(pool, item, [0])
        transfers.spill([(item, [0])])
    found = transfers.fetch(pages, None).result()
    assert list(found) == [page.key for page in pages[:4]]
    assert np.array_equal(found[pages[2].key].block.bytes(), block_of(pages[2]).bytes())
    store.gate.set()
    transfers.close()
    assert all(store.places(page.key) for page in pages[:4])


def test_a_drop_outlasts_queued_writes():
    store = GatedStore()
    with closing(Transfers(make_pool(), store)) as transfers:
        transfers.write_through([(span("a"), [0, 1, 2])])
        transfers.spill([(span("b"), [0, 1, 2])])
        transfers.spill([(span("kept"), [0, 1, 2])])
        transfers.drop(["a", "b"])
        store.gate.set()
    assert set(tier_state(store, "host").spans) == {"kept"}


def test_a_lost_host_copy_falls_back_to_disk(tmp_path):
    class Unreachable(LocalStore):
        def load(self, keys, place):
            if place.tier == "host":
                raise StoreError("gone")
            return super().load(keys, place)

    with closing(Unreachable(ROOMY, ROOMY, tmp_path)) as store:
        store.put([block_of(span("a"))])
        with closing(Transfers(make_pool(), store)) as transfers:
            assert transfers.fetch([span("a")], None).result()[span("a").key].tier == "disk"


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 0), overwrite])
def test_a_file_damaged_after_it_was_fetched_is_not_restored(tmp_path, damage):
    with closing(LocalStore(0, ROOMY, tmp_path)) as store:
        store.put([block_of(span("a"))])
        with closing(Transfers(make_pool(), store)) as transfers:
            (found,) = transfers.fetch([span("a")], None).result().values()
            damage(next(tmp_path.rglob("*.arrow")))
            assert not transfers.restore([(found, [0, 1, 2])]).result()


def test_a_tier_measured_to_be_slower_than_computing_is_skipped():
    class Slow(LocalStore):
        def load(self, keys, place):
            time.sleep(0.08)
            return super().load(keys, place)

    store, items = Slow(ROOMY), [span("a")]
    store.put([block_of(items[0])])
    with closing(Transfers(make_pool(), store)) as transfers:
        loaded = [bool(transfers.fetch(items, 1e-6).result()) for _ in range(4)]
        assert loaded == [True, True, True, False]
        assert transfers.fetch(items, 1.0).result()


def test_costs_shrug_off_one_stall_and_forget_old_ones():
    now, disk, size = 0.0, Place("disk"), 1 << 30
    costs = LoadCosts(lambda: now)
    for seconds in (0.5, 30, 0.5):
        costs.record(disk.route, size, seconds)
    assert costs.worth_loading(disk, size, compute_seconds=1)
    for _ in range(3):
        costs.record(disk.route, size, 30)
    assert not costs.worth_loading(disk, size, compute_seconds=1)
    assert costs.worth_loading(Place("host"), size, compute_seconds=1)
    now += SAMPLE_LIFE_SECONDS + 1
    assert costs.worth_loading(disk, size, compute_seconds=1)
