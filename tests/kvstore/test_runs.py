"""Prefix pages go to the lower tiers, and come back, in runs."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from affix.kvstore import LocalStore
from affix.kvstore.status import Place
from affix.kvstore.tiers.block import Block
from support.engines import empty_engine, new_engine, request, text
from support.kv import SHAPE, block_of, chain, tier_state

ROOMY = 1 << 28
PAGES = chain("chat", 8)
PAGE_BYTES = 16 * SHAPE.bytes_per_token


def run_of(pages):
    data = np.concatenate([block_of(page).bytes() for page in pages], axis=3)
    item = replace(pages[-1], tokens=16 * len(pages), parent=pages[0].parent)
    return Block.of_bytes(item, SHAPE, data, tuple(page.key for page in pages))


def assert_holds(store, tier, pages):
    for page, block in zip(pages, store.load([p.key for p in pages], Place(tier)), strict=True):
        start = 16 * block.keys.index(page.key)
        assert np.array_equal(block.bytes()[..., start : start + 16, :], block_of(page).bytes())


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_runs_that_overlap_keep_each_page_once(tmp_path, tier):
    with closing(LocalStore(ROOMY * (tier == "host"), ROOMY, tmp_path)) as store:
        store.put([run_of(PAGES[3:5]), run_of(PAGES)])
        assert_holds(store, tier, PAGES)
        state = tier_state(store, tier)
        assert state.entries == 8 and state.used_bytes < 9 * PAGE_BYTES
    with closing(LocalStore(0, ROOMY, tmp_path)) as store:
        assert_holds(store, "disk", PAGES)
    assert len(list(tmp_path.rglob("*.arrow"))) == 3


def test_a_runs_file_is_plain_arrow_that_lists_its_pages(tmp_path):
    with closing(LocalStore(0, ROOMY, tmp_path)) as store:
        store.put([run_of(PAGES)])
    table = pa.ipc.open_file(next(tmp_path.rglob("*.arrow"))).read_all()
    description = json.loads(table.schema.metadata[b"affix.kv"])
    assert table.schema.metadata[b"affix.format"] == b"3"
    assert description["pages"] == [page.key.hex() for page in PAGES]
    last = table["kv"].to_numpy().reshape(description["shape"])[..., -16:, :]
    assert np.array_equal(last.view(np.uint8), block_of(PAGES[-1]).bytes())


def test_a_prefix_loses_its_end_first():
    store = LocalStore(8 * PAGE_BYTES, eviction="lru")
    store.put([run_of(PAGES[:4]), run_of(PAGES[4:]), run_of(chain("other", 2))])
    assert [bool(store.places(page.key)) for page in PAGES] == [True] * 4 + [False] * 4
    assert tier_state(store, "host").evictions == 4


@pytest.mark.parametrize("shared", [1600, 1000, 40])
def test_a_long_prefix_is_a_few_files_and_any_start_of_it_hits(tmp_path, shared):
    prompt, store = text(1, 1600), LocalStore(0, ROOMY, tmp_path)
    with closing(store), new_engine(pages=104, store=store, always_load=True) as engine:
        engine.generate(request((*prompt, 33)))
        engine.generate(request(text(2, 1650)))
        engine.clear()
        assert len(list(tmp_path.rglob("*.arrow"))) == 2
        asked = request(prompt[:shared] + text(3, 9))
        assert engine.generate(asked).tokens == empty_engine().generate(asked).tokens
        assert engine.stats().counters.hit_tokens == {"disk": shared // 16 * 16}
