"""Images in the engine, against transformers on tiny checkpoints of each family."""

import shutil
import threading
from contextlib import closing
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from affix.engine import Engine, Message, Part, Request, RequestError, Reuse, Sampling
from affix.engine.models.fast_path import FastPathModel
from affix.engine.models.vision import VisionTower
from affix.engine.requests.layout import last_tokens
from affix.kvstore.tiers.store import LocalStore
from affix.policies.cache import LRU
from support.engines import assert_idle, text
from support.kernels import use_path
from support.tiny_vision import (
    VISION_FAMILIES,
    layout_of,
    picture,
    png,
    reference_answer,
    reference_inputs,
    saved,
    vision_engine,
    vision_model,
    vision_reference,
)

QUESTION = "Which of these shows the ferry, and at what time does it leave?"
CONTENT = ("Here are two pictures that were taken this morning.", png(1), "and", png(2, (40, 90)))
CONTENT += (QUESTION,)
_engine = cache(vision_engine)


def ask(layout, **reuse):
    return Request(layout, Sampling(max_tokens=8, ignore_eos=True), Reuse(**reuse))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.fixture
def encoded(monkeypatch):
    """The files that towers encode, in engines that are made from here on."""
    files, encode = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda *args: files.append(args[1]) or encode(*args))
    return files


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_answers_equal_transformers(family):
    engine = _engine(family, token_budget=20)
    prompt, answer, logits = reference_answer(family, *CONTENT)
    layout = layout_of(engine, *CONTENT)
    assert layout.tokens == prompt
    assert_close(engine.logits(ask(layout, cache=False), answer), logits)
    cold, warm = engine.generate(ask(layout)), engine.generate(ask(layout))
    assert cold.tokens == warm.tokens == answer
    assert warm.report.cached_tokens > layout.inputs[-1].end
    spans = layout_of(engine, *CONTENT, span=True)
    assert_close(engine.logits(ask(spans, anchor_ratio=1), answer), logits)
    assert_idle(engine)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl"])
@pytest.mark.parametrize("path", ["torch", "native"])
def test_a_batch_and_a_scored_prompt_equal_transformers(family, path, monkeypatch):
    use_path(path, monkeypatch)
    engine, prompts = vision_engine(family), [CONTENT, (png(3), QUESTION), (QUESTION, png(4))]
    assert isinstance(engine._executor._model, FastPathModel) == (path == "native")
    outputs = engine.generate_all([ask(layout_of(engine, *each)) for each in prompts])
    assert [each.tokens for each in outputs] == [reference_answer(family, *p)[1] for p in prompts]

    inputs = reference_inputs(family, *CONTENT)
    logprobs = vision_reference(family)(**inputs).logits[0, :-1].log_softmax(-1)
    scored = engine.generate(
        Request(layout_of(engine, *CONTENT), Sampling(max_tokens=0, prompt_logprobs=0))
    )
    expected = logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    assert_close(torch.tensor([each.logprob for each in scored.prompt_logprobs]), expected)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_prefix_that_ends_within_an_image_goes_on_exactly(family):
    engine = _engine(family, token_budget=20)
    layout = layout_of(engine, png(5), QUESTION)
    engine.generate(ask(layout))
    for block in reversed([*engine._cache.blocks.values()]):
        if block.item.key not in [page.key for page in _pages(engine, layout)[:2]]:
            engine._cache.discard(block)
    output = engine.generate(ask(layout))
    assert output.report.cached_tokens == 32 < layout.inputs[-1].end
    assert output.tokens == reference_answer(family, png(5), QUESTION)[1]


def _pages(engine, layout):
    return engine.inputs.requests([ask(layout)])[0].chain.items


@pytest.mark.parametrize("span", [False, True])
def test_images_with_equal_placeholders_share_nothing(span):
    engine = _engine("idefics3", token_budget=20)
    nearly = picture(6)
    nearly.putpixel((71, 55), (1, 2, 3))
    first, second = (
        layout_of(engine, file, QUESTION, span=span) for file in (png(6), saved(nearly))
    )
    assert first.tokens == second.tokens
    engine.generate(ask(first, salt=str(span)))
    assert engine.generate(ask(second, salt=str(span))).report.cached_tokens == 0


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "qwen3_vl"])
def test_eviction_hears_that_an_images_span_saves_the_towers_work_too(family, monkeypatch):
    heard, insert = {}, LRU.insert
    monkeypatch.setattr(
        LRU, "insert", lambda *args: heard.update({args[1].key: args[1]}) or insert(*args)
    )
    with vision_engine(family, eviction="lru") as engine:
        parts = [engine.prompts.image(png(1), True), Part(QUESTION, span=True), Part("?")]
        layout = engine.prompts.chat([Message("user", parts)])
        engine.generate(ask(layout))
        spans = (each for each in engine.resident().values() if each.is_span)
        image, words = sorted(spans, key=lambda each: each.tokens == len(QUESTION))
    assert heard[image.key].cost > image.tokens and heard[words.key].cost == words.tokens


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "gemma4", "qwen3_vl"])
def test_a_moved_image_equals_attention_that_is_masked_to_it(family):
    """Encoded alone, a span is as if nothing else in the prompt were there for it."""
    engine, model = _engine(family, token_budget=20), vision_reference(family)
    reordered = (CONTENT[3], "or rather", CONTENT[1], QUESTION)
    first, layout = (
        layout_of(engine, *each, span=True, span_encoding="alone") for each in (CONTENT, reordered)
    )
    engine.generate(ask(first))
    report = engine.generate(ask(layout)).report
    assert [span.source for span in report.spans] == ["device"] * 2

    inputs = reference_inputs(family, *reordered)
    masks = _masks(family, layout)
    if family == "qwen3_vl":
        inputs["position_ids"] = model.model.get_rope_index(**inputs)[0]
    expected = model(**inputs | {"attention_mask": masks}).logits[0, -1:]
    assert_close(engine.logits(ask(layout)), expected)
    # Short of 1, every token goes the way of an anchor.
    for selector in ("attention", "deviation"):
        anchored = ask(layout, anchor_ratio=0.999, anchor_selector=selector)
        assert_close(engine.logits(anchored), model(**inputs).logits[0, -1:])


def _masks(family, layout):
    at = torch.arange(len(layout))
    causal, block = at[:, None] >= at, torch.zeros(len(at), len(at), dtype=torch.bool)
    for span in layout.shared:
        start, end = span.position, span.position + len(span)
        causal[start:end, :start] = False
        block[start + 1 : end - 1, start + 1 : end - 1] = True
    if not family.startswith("gemma"):
        return causal[None, None]
    full = causal | block if family == "gemma3" else causal
    sliding = (causal | block) & (at[:, None] - at < 24)
    return {"full_attention": full[None, None], "sliding_attention": sliding[None, None]}


def test_a_hybrids_image_is_exact_behind_what_it_was_encoded_behind():
    engine = _engine("qwen3_5", token_budget=20)
    layout = layout_of(engine, png(7), QUESTION, span=True, lead_in="")
    _, answer, logits = reference_answer("qwen3_5", png(7), QUESTION)
    assert_close(engine.logits(ask(layout), answer), logits)
    assert engine.generate(ask(layout)).report.spans[0].source == "device"


def test_embeddings_are_kept_by_pixels_for_their_tenant_and_cached_kv_needs_none(encoded, tmp_path):
    with closing(LocalStore(2**23, 0, tmp_path)) as store:
        with vision_engine("idefics3", store=store) as engine:
            for opening, file in ("a", png(1)), ("b", saved(picture(1), "WEBP", lossless=True)):
                engine.generate(ask(layout_of(engine, opening, file, QUESTION)))
            assert len(encoded) == 1
            layout = layout_of(engine, png(1), QUESTION, span=True)
            expected = engine.generate(ask(layout, tenant="other")).tokens
            assert len(encoded) == 2
        with vision_engine("idefics3", store=store, always_load=True) as engine:
            output = engine.generate(ask(layout, tenant="other"))
            assert (output.report.spans[0].source, output.tokens) == ("host", expected)
            assert len(encoded) == 2


@pytest.mark.parametrize("span", [False, True])
def test_other_requests_go_on_while_an_image_is_encoded(span, monkeypatch):
    gate, encode = threading.Event(), VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda *args: gate.wait(60) and encode(*args))
    with vision_engine("idefics3", token_budget=32) as engine:
        opening = CONTENT[0] * 2
        slow = ask(layout_of(engine, opening, png(1), QUESTION, span=span))
        quick = ask(layout_of(engine, opening + QUESTION * 9))
        engine.add(slow)
        engine.step()
        engine.add(quick)
        finished = []
        while engine.busy:
            finished += [output.request_id for output in engine.step() if output.final]
            if finished:
                gate.set()
        assert finished == [quick.id, slow.id]
        assert_idle(engine)


@pytest.mark.parametrize("cause", ["lack its vision tower's connector", "is quantized"])
def test_a_checkpoint_whose_tower_is_unusable_still_serves_text(cause, tmp_path):
    folder = shutil.copytree(vision_model("idefics3"), tmp_path / "model")
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    name = "model.connector.modality_projection.proj.weight"
    if cause == "is quantized":
        weights[f"{name}_scale"] = torch.ones(1)
    else:
        del weights[name]
    save_file(weights, folder / "model.safetensors")
    with Engine(folder, device_cache=2**22) as engine:
        with pytest.raises(RequestError, match=cause):
            engine.generate(ask(layout_of(engine, png(1), QUESTION, span=True)))
        assert len(engine.generate(ask(layout_of(engine, QUESTION))).tokens) == 8
        assert_idle(engine)


def test_discovery_keeps_the_text_after_an_image_that_is_replaced():
    """With one layer, KV doesn't depend on context, so what is moved rightly is exact."""
    folder, notes = vision_model("qwen3_vl", num_hidden_layers=1), bytes(text(1, 400)).decode()
    with Engine(folder, dtype="float32", device_cache=2**22, discover=True) as engine:
        for file in png(1), png(2), png(3, (24, 80)):
            layout = layout_of(engine, CONTENT[0], file, notes, png(4), QUESTION, span=True)
            output = engine.generate(ask(layout))
            assert_close(engine.logits(ask(layout)), engine.logits(ask(layout, cache=False)))
            if file != png(1):  # Even behind equal placeholders, it is an edit with a seam.
                assert (
                    output.report.kept[-1].start + output.report.kept[-1].tokens < len(layout) - 31
                )
                assert sum(use.tokens for use in output.report.kept) > 380


@pytest.mark.slow
def test_ranks_take_an_images_embeddings_from_the_first():
    _, answer, logits = reference_answer("qwen3_vl", *CONTENT)
    threads = torch.get_num_threads()
    with vision_engine("qwen3_vl", tensor_parallel_size=2, threads=threads) as engine:
        assert_close(engine.logits(ask(layout_of(engine, *CONTENT)), answer), logits)


def test_a_prompt_is_not_cut_within_an_image_that_is_read_whole():
    engine = _engine("qwen3_vl", token_budget=20)
    layout = layout_of(engine, png(1), QUESTION)
    with pytest.raises(RequestError, match="cut within an image"):
        engine.generate(ask(last_tokens(layout, len(layout) - 20)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl"])
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_narrower_numbers_stay_near(family, options):
    _, answer, expected = reference_answer(family, *CONTENT)
    with vision_engine(family, **options) as engine:
        logits = engine.logits(ask(layout_of(engine, *CONTENT)), answer)
    assert (logits - expected).norm() < 0.15 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "gemma4", "qwen3_vl"])
def test_the_smallest_images_are_read_as_transformers_reads_them(family):
    content = png(1, (1, 1)), png(2, (3, 4)), png(3, (50, 1))
    engine = _engine(family, token_budget=20)
    prompt, answer, _ = reference_answer(family, *content, tokens=8)
    layout = layout_of(engine, *content)
    assert (layout.tokens, engine.generate(ask(layout)).tokens) == (prompt, answer)


LISTS_ONLY = (
    "{% for m in messages %}<|im_start|>{% for item in m.content %}"
    "{{ '[<image>]' if item.type == 'image' and m.role == 'user' else item.text }}"
    "{% endfor %}<|im_end|>{% endfor %}"
)
STRINGS_ONLY = "{% for m in messages %}<|im_start|>{{ m.content + '<|im_end|>' }}{% endfor %}"


@pytest.mark.parametrize(("template", "brackets"), [(LISTS_ONLY, 1), (STRINGS_ONLY, 0)])
def test_every_image_and_text_reaches_the_prompt_whatever_the_template(template, brackets):
    prompts = vision_engine("idefics3", chat_template=template).prompts
    images = [prompts.image(png(seed)) for seed in (1, 2)]
    layout = prompts.chat(
        [
            Message("system", "Be brief."),
            Message("user", [Part("My <image> tag"), images[0]]),
            Message("tool", [replace(images[1], span=True), Part("Done")]),
        ],
        add_special_tokens=True,
    )
    written = prompts.tokenizer.decode(layout.tokens)
    assert all(each in written for each in ("Be brief.", "My <image> tag", "Done"))
    assert written.count("[") == brackets
    assert [span.span_id for span in layout.shared] == [images[1].image.id]
    placeholders = [index for index, token in enumerate(layout.tokens) if token == 259]
    assert len(placeholders) == 160
    assert [at for each in layout.inputs for at in range(each.start, each.end)] == placeholders[:80]
