"""The pool, the tiers and the keys follow what each layer declares that it caches."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from affix.engine import Engine, ModelError, Reuse
from affix.engine.models.checkpoint import inspect_model
from affix.kvstore import LocalStore
from affix.kvstore.device.pool import LayerPools
from affix.kvstore.shapes import BorrowedKV, LatentKV, LayerKV, RecurrentState, cache_groups
from affix.kvstore.transfer.copier import PackingCopier, StagedCopier, copier_for
from affix.kvstore.transfer.transfers import Transfers
from support import kv
from support.engines import request, span, text
from support.tiny_models import reference_model, tiny_model

ROOMY = 1 << 26
CACHES = [
    LayerKV(2, 8, window=32),
    RecurrentState(1000),
    LayerKV(1, 32),
    LatentKV(24),
    LayerKV(2, 8),
    BorrowedKV(2),
]
LAST = 2


def new_pools(dtype):
    pools = LayerPools(CACHES, dtype, 16, 16, torch.device("cpu"))
    for pool in pools.pools:
        pool.kv.zero_()
    return pools


def slots(pages, tokens):
    return [page * 16 + offset for page in pages for offset in range(16)][:tokens]


def test_each_layer_takes_the_memory_that_it_declares():
    pools = new_pools("float32")
    shapes = {layer: tuple(own.shape) for layer, own in pools.written.items()}
    assert shapes == {0: (2, 2, 256, 8), 2: (2, 1, 256, 32), 3: (1, 1, 256, 24), 4: (2, 2, 256, 8)}
    assert pools.read[5] is pools.written[2]
    assert copier_for(*pools.pools).shape.bytes_per_token == 4 * (32 + 64 + 24 + 32)


@pytest.mark.parametrize("caches", [[BorrowedKV(1), LayerKV(1, 8)], [RecurrentState(8)]])
def test_caches_that_no_pool_can_hold_are_refused(caches):
    with pytest.raises(ValueError, match="layer"):
        cache_groups(caches, "float32")


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("tier", "staged"), [("host", False), ("disk", False), ("disk", True)])
def test_unlike_layers_come_back_from_each_tier(tmp_path, dtype, tier, staged):
    def connect(pools):
        copier = copier_for(*pools.pools)
        if staged:
            copier = PackingCopier([StagedCopier(pool, 2048) for pool in pools.pools])
        return closing(Transfers(pools.pools[0], store, always_load=True, copier=copier))

    source, target = new_pools(dtype), new_pools(dtype)
    for own in source.written.values():
        own.view(torch.uint8).random_()
    entries = [kv.span("document", 40), *kv.chain("prompt", 2)]
    before, after = [[7, 2, 3], [9], [0]], [[1, 12, 5], [6], [7]]
    store = LocalStore(ROOMY, ROOMY, tmp_path)
    with connect(source) as transfers:
        transfers.write_through([(entries[0], before[0])]).stored.result()
        transfers.spill([(entries[2], before[2]), (entries[1], before[1])])
    if tier == "disk":
        store.close()
        store = LocalStore(0, ROOMY, tmp_path)
    with closing(store), connect(target) as transfers:
        found = transfers.fetch(entries, None).result()
        assert [found[entry.key].tier for entry in entries] == [tier] * 3
        assert transfers.restore([*zip(found.values(), after, strict=True)]).result()
    for entry, old, new in zip(entries, before, after, strict=True):
        for layer, own in source.read.items():
            restored = target.read[layer].view(torch.uint8)[:, :, slots(new, entry.tokens)]
            assert restored.equal(own.view(torch.uint8)[:, :, slots(old, entry.tokens)])


@pytest.fixture
def folder():
    return tiny_model("llama", num_hidden_layers=LAST + 1)


@pytest.fixture
def engine_with(folder, monkeypatch):
    def engine_with(cache, **options):
        spec = inspect_model(folder)
        attention = (*spec.attention[:LAST], replace(spec.attention[LAST], cache=cache))
        declared = replace(spec, attention=attention)
        monkeypatch.setattr("affix.engine.engine.inspect_model", lambda *_: declared)
        return Engine(folder, dtype="float32", device_cache=1 << 20, **options)

    return engine_with


def test_a_layer_that_borrows_kv_equals_transformers_from_every_tier(folder, engine_with, tmp_path):
    model, prompt, lent = reference_model(folder), text(1, 70), {}
    lender, borrower = (model.model.layers[index].self_attn for index in (0, LAST))
    hooks = []
    for name in ("k_proj", "v_proj"):
        keep, lend = (getattr(each, name).register_forward_hook for each in (lender, borrower))
        hooks.append(keep(lambda _, x, y, name=name: lent.update({name: y})))
        hooks.append(lend(lambda *_, name=name: lent[name]))
    expected = model(torch.tensor([prompt])).logits[0, -1:]
    for hook in hooks:
        hook.remove()

    for cached in (0, 64):
        store = LocalStore(ROOMY, ROOMY, tmp_path)
        with closing(store), engine_with(BorrowedKV(0), store=store, always_load=True) as engine:
            torch.testing.assert_close(engine.logits(request(prompt)), expected, atol=2e-3, rtol=0)
            assert engine.stats().counters.hit_tokens["disk"] == cached
            anchored = request(span(2, 50), prompt, reuse=Reuse(anchor_ratio=0.3, anchor_depth=0.5))
            assert engine.generate(anchored).report.anchors
    usual = engine_with(None).info
    assert engine.info.kv_bytes_per_token * (LAST + 1) == usual.kv_bytes_per_token * LAST
    assert engine.info.identity != usual.identity


def test_a_cache_that_no_layer_computes_is_refused(engine_with):
    with pytest.raises(ModelError, match="unsupported cache: LatentKV"):
        engine_with(LatentKV(24))
