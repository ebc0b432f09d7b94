"""What is deleted, unstored or long unused leaves every tier and file, across restarts too."""

import os
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from affix.engine import Reuse
from affix.engine.async_engine import AsyncEngine
from affix.kvstore import LocalStore
from affix.kvstore.entries import DEFAULT_KV_TTL, Retention
from affix.kvstore.status import StoreError
from affix.kvstore.tiers.files import read_header
from support import kv
from support.engines import assert_idle, empty_engine, new_engine, primed, request, span, text
from support.waiting import wait_for

ROOMY = 1 << 26
OPENING, DOCUMENT, OTHER, QUESTION = text(1, 32), span(2, 100), span(3, 60), text(4, 70)
PROMPT = (OPENING, DOCUMENT, QUESTION)
ANCHORED = Reuse(anchor_ratio=0.3)
FIRST_RELEASE = Path(__file__).parents[1] / "fixtures/releases/19d0cad/kv"


class Node:
    """An engine over a store, in a folder that outlives both."""

    def __init__(self, folder):
        self.folder = folder
        self.running = ExitStack()
        self.restart()

    def restart(self, pages=512):
        self.running.close()
        self.store = self.running.enter_context(closing(LocalStore(ROOMY, ROOMY, self.folder)))
        engine = new_engine(pages=pages, store=self.store, always_load=True)
        self.engine = self.running.enter_context(engine)

    def ask(self, *parts, **reuse):
        """The cached tokens, having checked the answer."""
        asked = request(*parts, reuse=Reuse(**reuse))
        output = self.engine.generate(asked)
        assert output.tokens == empty_engine().generate(asked).tokens
        return output.report.cached_tokens

    def finish(self):
        while self.engine.busy:
            self.engine.step()
        assert_idle(self.engine)

    def tokens_in_files(self):
        return sum(item.tokens for item in items_in(self.folder))

    def tokens_anywhere(self):
        """The most that any tier holds once all has been written down."""
        on_device = sum(item.tokens for item in self.engine.resident().values())
        self.restart()
        return max(on_device, self.tokens_in_files())


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    node.running.close()


@pytest.fixture
def wait_hours(monkeypatch):
    def wait_hours(hours):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + 3600 * hours)

    return wait_hours


def items_in(folder):
    return [read_header(path).item for path in folder.rglob("*.arrow")]


@pytest.mark.parametrize("restarts", [0, 1, 2])
@pytest.mark.parametrize("ratio", [0, 0.3])
def test_a_deleted_span_takes_all_that_is_downstream_and_no_more(node, ratio, restarts):
    node.ask(*PROMPT, anchor_ratio=ratio)
    node.ask(*PROMPT, anchor_ratio=ratio, tenant="other")
    for more in range(restarts):
        node.restart()
        node.ask(*PROMPT, text(5, 40 * more + 1), anchor_ratio=ratio)
    node.engine.drop([DOCUMENT.span_id]).result()
    assert sum(item.tokens for item in node.engine.resident().values() if not item.tenant) == 32
    node.restart()
    assert sum(item.tokens for item in items_in(node.folder) if not item.tenant) == 32
    assert node.ask(*PROMPT, anchor_ratio=ratio) == 32
    assert node.ask(*PROMPT, anchor_ratio=ratio, tenant="other") > 100


@pytest.mark.parametrize(("family", "left"), [("gpt2", 32), ("sdar", 32), ("modernbert", 0)])
def test_deletion_reaches_the_files_of_every_kind_of_model(tmp_path, family, left):
    for deleting in (False, True):
        store = LocalStore(ROOMY, ROOMY, tmp_path)
        with closing(store), new_engine(family, store=store, always_load=True) as engine:
            engine.generate(request(*PROMPT, reuse=ANCHORED))
            if deleting:
                engine.drop([DOCUMENT.span_id]).result()
        assert (sum(item.tokens for item in items_in(tmp_path)) == left) == deleting


def test_a_deletion_that_the_store_fails_is_not_reported_as_done(node, monkeypatch):
    def fail(ids, tenant):
        raise StoreError("the disk is gone")

    monkeypatch.setattr(node.store, "drop", fail)
    with pytest.raises(StoreError, match="the disk is gone"):
        node.engine.drop([DOCUMENT.span_id]).result()
    node.ask(*PROMPT)


def test_a_page_whose_last_row_opens_the_span_goes_with_it(node):
    node.ask(text(1, 15), DOCUMENT, QUESTION, anchor_ratio=0.3, anchor_selector="first")
    node.engine.drop([DOCUMENT.span_id])
    assert node.tokens_anywhere() == 0


def test_a_lead_in_and_remembered_anchors_go_too(node):
    document = primed(2, 100, text(6, 20))
    node.ask(document, QUESTION, anchor_ratio=0.3)
    assert node.engine.inputs.anchor_memo.weight
    node.engine.drop([document.span_id])
    assert (node.engine.inputs.anchor_memo.weight, node.tokens_anywhere()) == (0, 0)


def test_pages_behind_more_spans_than_are_listed_still_go(node):
    parts = [part for seed in range(300) for part in (span(seed, 1, head=()), (40,))]
    node.restart(pages=1024)
    node.engine.generate(request(*parts, QUESTION))
    node.restart()
    node.engine.drop(["span-299"]).result()
    pages = [item for item in items_in(node.folder) if not item.is_span]
    assert sum(item.tokens for item in pages) == 256


@pytest.mark.parametrize("deleted", [DOCUMENT.span_id, "resp_1"])
@pytest.mark.parametrize("steps", [0, 1, 2, 3, 6])
def test_a_request_under_way_finishes_and_leaves_nothing(node, steps, deleted):
    asked = request(DOCUMENT, QUESTION, max_tokens=40, reuse=replace(ANCHORED, tag="resp_1"))
    node.engine.add(asked)
    outputs = [output for _ in range(steps) for output in node.engine.step()]
    node.engine.drop([deleted])
    while node.engine.busy:
        outputs += node.engine.step()
    assert [t for each in outputs for t in each.tokens] == empty_engine().generate(asked).tokens
    assert_idle(node.engine)
    assert (node.engine.inputs.anchor_memo.weight, node.tokens_anywhere()) == (0, 0)


def test_a_request_from_before_the_deletion_keeps_only_its_other_spans(node):
    before = time.time() - 1
    node.engine.drop([DOCUMENT.span_id])
    node.ask(DOCUMENT, OTHER, QUESTION, as_of=before, declared=(DOCUMENT.span_id,))
    node.finish()
    node.restart()
    assert [item.span_ids for item in items_in(node.folder)] == [(OTHER.span_id,)]


def test_text_that_is_declared_again_while_it_is_read_is_stored_again(node):
    node.engine.warm([DOCUMENT])
    node.engine.add(request(DOCUMENT, QUESTION, max_tokens=40))
    node.engine.step()
    node.engine.drop([DOCUMENT.span_id])
    node.engine.add_spans([DOCUMENT])
    node.finish()
    node.restart()
    assert [item.retention for item in items_in(node.folder)] == [Retention.DECLARED]


def test_writes_in_flight_are_deleted_too():
    store = kv.GatedStore()
    with closing(store), new_engine(pages=16, store=store) as engine:
        engine.generate(request(DOCUMENT, QUESTION))
        engine.generate(request(text(7, 230), reuse=Reuse(cache=False)))
        dropped = engine.drop([DOCUMENT.span_id])
        store.gate.set()
        dropped.result()
    assert store.puts and not store.host.held


@pytest.mark.parametrize("restart", [False, True])
def test_a_deleted_response_takes_its_own_kv_and_later_turns(node, restart):
    node.ask(OPENING, (33,), tag="resp_earlier")
    turn = (OPENING, DOCUMENT, OTHER, QUESTION)
    node.ask(*turn, tag="resp_1", declared=(OTHER.span_id,))
    node.finish()
    if restart:
        node.restart()
    node.ask(*turn, text(5, 50), tag="resp_2", declared=(OTHER.span_id,))
    node.engine.drop(["resp_1"], "other")
    node.engine.drop(["resp_1"])
    assert node.tokens_anywhere() == 32 + 62
    assert node.ask(*turn) == 32 + 60


def test_an_unstored_request_stays_in_memory_but_for_declared_spans(node):
    node.restart(pages=24)
    prompt, reuse = (*PROMPT, OTHER, (33,)), {"persist": False, "declared": (OTHER.span_id,)}
    node.ask(*prompt, **reuse)
    node.ask(text(7, 370), persist=False)
    node.engine.clear()
    assert node.ask(*prompt, **reuse) == 96 + 100 + 60
    node.restart()
    assert [item.span_ids for item in items_in(node.folder)] == [(OTHER.span_id,)]


@pytest.mark.parametrize("evicted", [False, True])
def test_text_that_a_stored_request_brings_too_is_kept_as_its_own(node, evicted):
    node.restart(pages=24)
    node.ask(*PROMPT, persist=False)
    if evicted:
        node.ask(text(7, 370), persist=False)
        node.engine.clear()
    node.ask(*PROMPT, tag="resp_1")
    node.finish()
    node.restart()
    assert node.ask(*PROMPT) == 96 + 100
    node.engine.drop(["resp_1"])
    assert node.tokens_anywhere() == 0


@pytest.mark.parametrize("restart", [False, True])
def test_undeclared_kv_expires_and_declared_kv_stays(node, wait_hours, restart):
    late = span(8, 20)
    node.ask(*PROMPT, OTHER, late, (33,), declared=(OTHER.span_id,))
    node.engine.warm([late])
    node.restart()
    node.ask(*PROMPT)
    wait_hours(DEFAULT_KV_TTL / 3600 + 1)
    if restart:
        node.restart()
    else:
        node.engine.wait(0)
        node.store.expire()
    assert not node.engine.resident()
    assert node.tokens_in_files() == 62 + 22
    assert node.ask(*PROMPT, OTHER, late, (33,)) == 60 + 20


def test_moving_down_a_tier_gives_no_more_time_but_a_use_does(node, wait_hours):
    node.ask(text(1, 40))
    node.ask(text(2, 56))
    wait_hours(20)
    node.ask(text(1, 40))
    node.restart()
    wait_hours(20)
    node.restart()
    assert (node.ask(text(1, 40)), node.ask(text(2, 56))) == (32, 0)


def test_an_idle_engines_figures_follow_what_expires(wait_hours):
    engine = new_engine()
    engine.generate(request(QUESTION))
    with closing(AsyncEngine(engine)) as running:
        assert running.stats().pages.cached
        wait_hours(25)
        engine.wake()
        wait_for(lambda: not running.stats().pages.cached)


def test_a_store_expires_by_itself(tmp_path):
    with closing(LocalStore(ROOMY, ROOMY, tmp_path, kv_ttl=0.1)) as store:
        store.put([kv.block_of(kv.span("marked"))])
        assert store.disk.bytes_written
        wait_for(lambda: not store.host.held and not list(tmp_path.rglob("*.arrow")))


def test_a_folder_that_no_store_has_now_is_cleared_too(tmp_path, wait_hours):
    kept = replace(kv.span("kept"), retention=Retention.DECLARED)
    with closing(LocalStore(0, ROOMY, tmp_path)) as store:
        with closing(LocalStore(0, ROOMY, tmp_path)) as stopped:
            stopped.put([*map(kv.block_of, (kv.span("deleted"), kv.span("marked"), kept))])
        store.drop(["deleted"])
        assert len(items_in(tmp_path)) == 2
        wait_hours(25)
        store.expire()
        assert items_in(tmp_path) == [kept]


def test_an_audit_makes_up_for_what_a_stopped_store_missed(node, wait_hours):
    node.ask(DOCUMENT, QUESTION, declared=(DOCUMENT.span_id,))
    node.ask(OTHER, (33,))
    node.finish()
    node.restart()
    asked = node.store.unaudited()[""]
    node.store.audit("", asked, declared={OTHER.span_id})
    assert (node.store.unaudited(), node.tokens_in_files()) == ({}, 62)
    wait_hours(25)
    node.store.expire()
    assert node.tokens_in_files() == 62


@pytest.fixture
def old_files(tmp_path):
    shutil.copytree(FIRST_RELEASE, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.arrow"):
        os.utime(path, (0, 0))
    return items_in(tmp_path)


def test_any_deletion_takes_a_tenants_pages_that_name_no_sources(tmp_path, old_files):
    with closing(LocalStore(0, ROOMY, tmp_path)) as store:
        store.drop(["anything"])
    assert set(items_in(tmp_path)) == {item for item in old_files if item.is_span or item.tenant}


def test_old_files_get_a_full_term_and_their_spans_wait_for_the_registry(
    tmp_path, old_files, wait_hours
):
    LocalStore(0, ROOMY, tmp_path).close()
    assert set(items_in(tmp_path)) == set(old_files)
    wait_hours(25)
    with closing(LocalStore(0, ROOMY, tmp_path)) as store:
        assert set(items_in(tmp_path)) == {item for item in old_files if item.is_span}
        for tenant, ids in store.unaudited().items():
            store.audit(tenant, ids, declared=ids if tenant else ())
        store.expire()
    assert set(items_in(tmp_path)) == {item for item in old_files if item.is_span and item.tenant}
