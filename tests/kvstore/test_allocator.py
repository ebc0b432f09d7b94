import random

import pytest

from affix.kvstore.device.cache import PageAllocator, PageTable, page_runs


def new_pool(pages=64):
    return PageAllocator(pages, 4)


def test_pages_are_never_lost_or_given_twice():
    pool, rng, owners = new_pool(), random.Random(0), []
    for _ in range(2000):
        if owners and (rng.random() < 0.45 or not pool.free):
            pool.release(owners.pop(rng.randrange(len(owners))))
        else:
            after = rng.choice(owners)[-1] if owners and rng.random() < 0.5 else None
            count = rng.randint(1, min(12, pool.free))
            owners.append(pool.allocate(count, after=after, headroom=rng.randrange(5)))
            assert len(owners[-1]) == count
        held = [page for pages in owners for page in pages]
        assert len(set(held)) == len(held) == 64 - pool.free
    for pages in owners:
        pool.release(pages)
    assert pool.allocate(64) == list(range(64))
    with pytest.raises(MemoryError):
        pool.allocate(1)


def test_sequences_that_grow_side_by_side_each_stay_one_run():
    pool = new_pool()
    sequences = [pool.allocate(3, headroom=8) for _ in range(4)]
    for _ in range(8):
        for pages in sequences:
            pages += pool.allocate(1, after=pages[-1])
    assert [len(list(page_runs(pages))) for pages in sequences] == [1] * 4


def test_slot_ranges_cover_exactly_the_tokens_asked_for():
    pages = [5, 6, 2, 9, 10, 11]
    slots = [page * 4 + offset for page in pages for offset in range(4)]
    for start in range(24):
        for end in range(start, 25):
            ranges = PageTable(4, pages).slot_ranges(start, end)
            assert [slot + i for slot, length in ranges for i in range(length)] == slots[start:end]


def test_a_table_that_grows_and_shrinks_keeps_its_runs_whole():
    table, pages, rng = PageTable(4), [], random.Random(0)
    for _ in range(500):
        kept = rng.randint(0, len(pages))
        assert table.truncate(kept) == pages[kept:]
        del pages[kept:]
        for _ in range(rng.randrange(9)):
            pages.append(pages[-1] + 1 if pages and rng.random() < 0.6 else rng.randrange(99))
        table.extend(pages[kept:])
        runs = [(4 * page, 4 * count) for page, count in page_runs(pages)]
        assert table.slot_ranges(0, 4 * len(pages)) == runs
    with pytest.raises(ValueError, match="can't hold"):
        table.slot_ranges(0, 4 * len(pages) + 1)
