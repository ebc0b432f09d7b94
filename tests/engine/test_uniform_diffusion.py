"""DiffusionGemma's decoding, against transformers' own loop with the same noise."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch

from affix.engine import Denoising, Engine, RequestError
from affix.engine.decoding.sequence import SamplingState
from affix.engine.requests.request import Resume
from support.engines import assert_idle, primed, request, text
from support.tiny_models import reference_model, tiny_model

FAMILY = "diffusion_gemma"
PROMPT = text(1, 70)


@cache
def engine_with(folder, **options):
    return Engine(folder, dtype="float32", **{"device_cache": 1 << 22, **options})


@pytest.fixture(scope="module")
def folder_with(tmp_path_factory):
    @cache
    def folder_with(bound=12.0, confidence=0.005, stability=1):
        folder = tmp_path_factory.mktemp(FAMILY)
        shutil.copytree(tiny_model(FAMILY), folder, dirs_exist_ok=True)
        settings = {
            "max_denoising_steps": 4,
            "confidence_threshold": confidence,
            "stability_threshold": stability,
            "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": bound},
        }
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return folder_with


def generated_by_transformers(folder, asked, monkeypatch):
    """Also how many steps it took. Its random numbers are replaced by the request's."""
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as generation

    model, sampling = reference_model(folder), SamplingState(asked, None)
    length, at, steps = model.config.canvas_length, {"place": None}, []
    prepare = model._prepare_denoiser_inputs

    def start_canvas(*args, **kwargs):
        at.update(place=0 if at["place"] is None else at["place"] + length, step=-1)
        return prepare(*args, **kwargs)

    def noise(sampler, batch_size, device):
        at["step"] += 1
        return torch.tensor(sampling.noise(at["place"], at["step"], length, sampler.vocab_size))[
            None
        ]

    def draw(chances, num_samples):
        steps.append(at["step"])
        if not asked.sampling.temperature:
            return chances.argmax(-1, keepdim=True)
        uniforms = sampling.denoise(range(length), at["place"], at["step"], 1).uniforms
        return torch.searchsorted(chances.double().cumsum(-1), torch.tensor(uniforms)[:, None])

    with monkeypatch.context() as patch:
        patch.setattr(model, "_prepare_denoiser_inputs", start_canvas)
        patch.setattr(generation.EntropyBoundSampler, "initialize_canvas", noise)
        patch.setattr(torch, "multinomial", draw)
        prompt, most = torch.tensor([asked.layout.tokens]), asked.sampling.max_tokens
        output = model.generate(prompt, max_new_tokens=most)
    return output.sequences[0, prompt.shape[1] :][:most].tolist(), len(steps)


@pytest.mark.parametrize(
    ("temperature", "settings"), [(0, {}), (1, {}), (1, {"confidence": 9.0, "stability": 0})]
)
def test_answers_equal_transformers_cold_and_warm(folder_with, temperature, settings, monkeypatch):
    engine = engine_with(folder := folder_with(**settings), token_budget=24)
    engine.clear()
    length = engine.info.canvas_length
    asked = request(PROMPT, max_tokens=2 * length + 5, temperature=temperature)
    expected, steps = generated_by_transformers(folder, asked, monkeypatch)
    assert steps == (3 if settings else 12)
    for cached in (0, 64):
        output = engine.generate(asked)
        assert (output.tokens, output.report.cached_tokens) == (expected, cached)
    assert (
        engine.generate(replace(asked, resume=Resume(tuple(expected[:length])))).tokens
        == (expected[length:])
    )
    later = engine.generate(request(PROMPT + tuple(expected), text(2, 5), max_tokens=1))
    assert later.report.cached_tokens > len(PROMPT) + 2 * length - engine.info.page_size
    assert_idle(engine)


@pytest.mark.parametrize("prompt", [PROMPT[:3], PROMPT])
def test_a_canvas_reads_a_prompt_or_a_span_as_transformers_does(folder_with, prompt):
    engine = engine_with(folder := folder_with(), token_budget=24)
    canvas = text(3, engine.info.canvas_length)
    tokens = torch.tensor([prompt + text(2, 40)]), torch.tensor([canvas])
    model = reference_model(folder)
    short = model(tokens[0][:, : len(prompt)], decoder_input_ids=tokens[1]).logits[0]
    torch.testing.assert_close(engine.logits(request(prompt), canvas), short, atol=2e-3, rtol=0)
    spanned = engine.logits(request(prompt, primed(2, 40, prompt)), canvas)
    expected = model(tokens[0], decoder_input_ids=tokens[1]).logits[0]
    torch.testing.assert_close(spanned, expected, atol=2e-3, rtol=0)


def test_batches_and_preemption_change_no_token(folder_with):
    roomy = engine_with(folder_with(), token_budget=24)
    length, page_bytes = roomy.info.canvas_length, 16 * roomy.info.kv_bytes_per_token
    asked = [request(text(n, 9), max_tokens=4 * length, temperature=1, seed=n) for n in range(3)]
    expected = [roomy.generate(each).tokens for each in asked]
    tight = engine_with(folder_with(), device_cache=(6 * length // 16 + 3) * page_bytes)
    assert [output.tokens for output in tight.generate_all(asked)] == expected
    assert tight.stats().counters.preemptions
    assert_idle(tight)


def test_options_that_it_lacks_are_refused(folder_with):
    engine = engine_with(folder_with(), token_budget=24)
    with pytest.raises(RequestError, match="logprobs needs a causal model"):
        engine.generate(request(PROMPT, logprobs=1))
    with pytest.raises(RequestError, match="its own settings"):
        engine.generate(replace(request(PROMPT), denoising=Denoising(block_length=8)))
