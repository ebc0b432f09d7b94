"""Refuses what no engine of a model can serve, before any work is spent on it."""

import math
from collections.abc import Iterable
from dataclasses import fields
from typing import get_args

from affix.engine.errors import ContextLengthError, RequestError
from affix.engine.requests.arrangement import PreparedRequest, arrange, least_generated
from affix.engine.requests.layout import Layout, Segment, Shared
from affix.engine.requests.request import (
    AnchorSelector,
    Denoising,
    DiffusionCache,
    Request,
    Sampling,
)
from affix.engine.status import EngineInfo


def prepare(request: Request, info: EngineInfo) -> PreparedRequest:
    """Validates and arranges a request, unless that is done. Raises `RequestError`."""
    if isinstance(request, PreparedRequest):
        return request
    _check_layout(request.layout, info)
    _check_sampling(request.sampling, info)
    _check_family(request, info)
    reuse = request.reuse
    if reuse.anchor_ratio is not None:
        _check_range("anchor_ratio", reuse.anchor_ratio, 0, 1)
    _check_range("anchor_depth", reuse.anchor_depth, 0.1, 1)
    _check_choice("anchor_selector", reuse.anchor_selector, get_args(AnchorSelector))

    least = least_generated(request, info)
    if least > info.max_model_len - request.layout.extent:
        raise ContextLengthError(
            f"This model's maximum context length is {info.max_model_len} tokens, but the prompt "
            f"takes {request.layout.extent} and {least} more are to be generated."
        )
    arrangement = arrange(request, info)
    check_spans(arrangement.shared, info)
    given = {field.name: getattr(request, field.name) for field in fields(request)}
    return PreparedRequest(**given, arrangement=arrangement)


def check_spans(spans: Iterable[Shared], info: EngineInfo) -> None:
    for span in spans:
        if not info.movable_spans:
            raise RequestError(
                "This model's RoPE scaling depends on the sequence's length, so its spans can't "
                "be shared. Send the text without `span`, or with `cache: false`."
            )
        if (tokens := len(span.encoding.tokens)) > info.max_model_len:
            raise RequestError(
                f"Span {span.span_id} takes {tokens} tokens to encode; the model's context holds "
                f"{info.max_model_len}."
            )
        for encoding in filter(None, (span.encoding, span.encoding.lead_in)):
            _check_tokens(encoding.token_range, info)


def check_block_length(length: int, info: EngineInfo) -> None:
    if info.causal_block not in (1, length):
        raise RequestError(f"This model's block_length is always {info.causal_block}.")


def _check_layout(layout: Layout, info: EngineInfo) -> None:
    if not (layout.segments if info.bidirectional and not info.shifted_logits else layout.prompt):
        raise RequestError("The prompt is empty.")
    for segments in (layout.prompt, layout.suffix):
        end = 0
        for segment in segments:
            if not len(segment) or segment.position < end:
                raise RequestError("A layout's segments must be in order, apart and not empty.")
            end = segment.position + len(segment)
            _check_tokens(_token_range(segment), info)


def _token_range(segment: Segment) -> tuple[int, int]:
    if isinstance(segment, Shared):
        return segment.encoding.token_range
    return min(segment.tokens), max(segment.tokens)


def _check_tokens(tokens: Iterable[int], info: EngineInfo, where: str = "the prompt") -> None:
    for token in tokens:
        if not 0 <= token < info.vocab_size:
            raise RequestError(
                f"Token id {token} in {where} is outside the vocabulary of {info.vocab_size}."
            )


def _check_sampling(sampling: Sampling, info: EngineInfo) -> None:
    if sampling.max_tokens is not None:
        least = 1 if sampling.prompt_logprobs is None else 0
        _check_range("max_tokens", sampling.max_tokens, least)
    _check_range("min_tokens", sampling.min_tokens, 0, sampling.max_tokens or math.inf)
    _check_range("temperature", sampling.temperature, 0)
    _check_range("top_p", sampling.top_p, 0, 1)
    _check_range("top_k", sampling.top_k, -1)
    _check_range("min_p", sampling.min_p, 0, 1)
    _check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    _check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_range("repetition_penalty", sampling.repetition_penalty, 0.01, 100)
    for name in ("logprobs", "prompt_logprobs"):
        _check_range(name, getattr(sampling, name) or 0, 0, info.vocab_size)
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)
    _check_tokens(sampling.logit_bias, info, "logit_bias")
    _check_tokens(sampling.stop_token_ids, info, "stop_token_ids")
    _check_tokens(sampling.prediction, info, "the prediction")
    if "" in sampling.stop:
        raise RequestError("A stop string can't be empty.")


def _check_family(request: Request, info: EngineInfo) -> None:
    sampling, denoising = request.sampling, request.denoising
    if not info.diffusion:
        if request.layout.suffix or denoising != Denoising():
            raise RequestError(
                "suffix, block_length, confidence_threshold, steps_per_block and diffusion_cache "
                "are for diffusion models, and this one is causal."
            )
        return
    causal_only = {
        "presence_penalty": sampling.presence_penalty != 0,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "repetition_penalty": sampling.repetition_penalty != 1,
        "logprobs": sampling.logprobs is not None or sampling.prompt_logprobs is not None,
        "min_tokens": sampling.min_tokens != 0,
        "anchor_depth": request.reuse.anchor_depth != 1,
        "Constrained output": sampling.grammar is not None,
    }
    for name, used in causal_only.items():
        if used:
            raise RequestError(f"{name} needs a causal model, and this is a diffusion model.")
    if not info.bidirectional:
        if request.layout.suffix:
            raise RequestError("suffix needs a bidirectional model, and this one is block-causal.")
        if denoising.block_length != Denoising().block_length:
            check_block_length(denoising.block_length, info)
    _check_range("block_length", denoising.block_length, 1)
    _check_range("confidence_threshold", denoising.confidence_threshold, 0, 1)
    if denoising.steps_per_block is not None:
        _check_range("steps_per_block", denoising.steps_per_block, 1)
    if denoising.cache is not None:
        _check_choice("diffusion_cache", denoising.cache, get_args(DiffusionCache))


def _check_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    if not least <= value <= most or value == math.inf:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise RequestError(f"{name} must be {bounds}, not {value}.")


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise RequestError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
