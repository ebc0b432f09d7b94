"""Refuses what no engine of a model can serve, and then what one engine's pool can't hold."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace
from itertools import product
from typing import get_args

from affix.engine.errors import ContextLengthError, RequestError
from affix.engine.requests.arrangement import (
    PreparedRequest,
    arrange,
    calibration_of,
    least_generated,
)
from affix.engine.requests.layout import InputRange, Layout, Segment, Shared
from affix.engine.requests.request import (
    AnchorSelector,
    Denoising,
    DiffusionCache,
    Request,
    Sampling,
)
from affix.engine.requests.span_states import effect_tokens
from affix.engine.status import EngineInfo


def prepare(request: Request, info: EngineInfo) -> PreparedRequest:
    """Validates and arranges a request, unless that is done. Raises `RequestError`."""
    if isinstance(request, PreparedRequest):
        own = request.arrangement
        # A replica may have started with another calibration than its ingress knows of.
        same = own.calibration == calibration_of(request, own.keys, info)
        return request if same else replace(request, arrangement=arrange(request, info))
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
    for each in arrangement.inputs:
        if each.first and each.image and (each.image.grid or each.image.bidirectional):
            raise RequestError("The prompt was cut within an image, which this model reads whole.")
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
        _check_inputs(span.encoding.inputs, range(span.encoding.head, tokens), info)
        if lead_in := span.encoding.lead_in:
            _check_inputs(lead_in.inputs, range(len(lead_in.tokens)), info)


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
    _check_inputs(layout.inputs, range(layout.prompt_end), info)
    for span in layout.shared:  # Here too, since one that isn't cached is checked nowhere else.
        _check_inputs(
            span.encoding.inputs, range(span.encoding.head, len(span.encoding.tokens)), info
        )
    for each, part in product(layout.inputs, layout.prompt):
        start, end = part.position, part.position + len(part)
        overlaps = isinstance(part, Shared) and each.start < end and start < each.end
        if overlaps and (each.embedded or not each.start <= start < end <= each.end):
            raise RequestError("Embeddings for a span, or a part's identity, go in its encoding.")


def _check_inputs(inputs: Iterable[InputRange], embeddable: range, info: EngineInfo) -> None:
    for each in inputs:
        if each.start < 0 or each.length < 1 or not each.identity:
            raise RequestError("An input range needs an identity, and at least one position.")
        if not each.embedded:
            continue
        if each.start not in embeddable or each.end - 1 not in embeddable:
            raise RequestError(f"The embeddings at {each.start} reach beyond their tokens.")
        if not each.image and len(each.embeddings) != 4 * each.length * info.hidden_size:
            raise RequestError(
                f"Embeddings at {each.start} must be float32 [{each.length}, {info.hidden_size}]."
            )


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
    if not info.diffusion and (request.layout.suffix or denoising != Denoising()):
        masked, kind = (
            ("masked ", "has its own settings") if info.canvas_length else ("", "is causal")
        )
        raise RequestError(
            "suffix, block_length, confidence_threshold, steps_per_block and diffusion_cache "
            f"are for {masked}diffusion models, and this one {kind}."
        )
    if not (info.diffusion or info.canvas_length):
        return
    causal_only = {
        "presence_penalty": sampling.presence_penalty != 0,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "repetition_penalty": sampling.repetition_penalty != 1,
        "logprobs": sampling.logprobs is not None or sampling.prompt_logprobs is not None,
        "min_tokens": sampling.min_tokens != 0,
        "anchor_depth": info.diffusion and request.reuse.anchor_depth != 1,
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


def check_capacity(request: PreparedRequest, info: EngineInfo) -> PreparedRequest:
    """Returns the request with `max_tokens` filled in, or raises `RequestError`."""
    check_span_capacity(request.arrangement.shared, info)
    pages, room = _pages_needed(request, info), _pages_within_reach(request, info)
    if pages > room:
        raise ContextLengthError(
            f"The request needs {pages} pages of {info.page_size} tokens, but the device cache has "
            f"{room}. Shorten it, lower max_tokens, or raise --device-cache."
        )
    _check_pass("The request", private_slots(request, least_generated(request, info)), info)
    if request.sampling.max_tokens is not None:
        return request
    most = least_generated(request, info)
    if not info.bidirectional:
        most += (room - pages) * info.page_size
        most = min(most, info.max_model_len - request.layout.extent)
    return replace(request, sampling=replace(request.sampling, max_tokens=most))


def fits(request: PreparedRequest, info: EngineInfo) -> bool:
    return _pages_needed(request, info) <= _pages_within_reach(request, info)


def sheds_pages(request: PreparedRequest) -> bool:
    """Whether its prompt can go to thin pages as it is computed. A probe goes over rows twice."""
    return not request.arrangement.anchor_groups


def _pages_within_reach(request: PreparedRequest, info: EngineInfo) -> int:
    """Thin pages count if the whole ones hold its spans, a window and a step."""
    roomy = info.thin_pages and shared_pages(request, info) + info.reach_pages <= info.pages
    return info.pages + (info.thin_pages if roomy and sheds_pages(request) else 0)


def check_span_capacity(spans: Iterable[Shared], info: EngineInfo) -> None:
    size = info.page_size
    slots = info.pages * size
    for span in spans:
        encoding = span.encoding
        lead_in = encoding.offset and encoding.offset + info.state_tokens
        own = len(encoding.tokens) + effect_tokens(encoding, info)
        if (tokens := -(-lead_in // size) * size + own) > slots:
            raise RequestError(
                f"Span {span.span_id} takes {tokens} tokens to encode; the device cache holds "
                f"{slots}."
            )
        _check_pass(f"Span {span.span_id}", len(span.encoding.tokens), info)


def private_slots(request: PreparedRequest, generated: int) -> int:
    """The most slots that a request fills on its way to `generated` tokens."""
    arrangement = request.arrangement
    anchors = arrangement.anchor_budget
    if anchors and request.reuse.anchor_selector == "deviation":
        anchors = sum(map(len, arrangement.shared))  # It runs them all in context to compare.
    return arrangement.private_tokens + anchors + generated


def _check_pass(subject: str, rows: int, info: EngineInfo) -> None:
    if info.longest_pass and rows > info.longest_pass:
        raise RequestError(
            f"{subject} takes {rows} tokens through the model at once, but the memory beside the "
            f"device cache has room for {info.longest_pass}. Shorten it, or lower --device-cache."
        )


def _pages_needed(request: PreparedRequest, info: EngineInfo) -> int:
    block = info.canvas_length or info.causal_block
    slots = private_slots(request, least_generated(request, info) + block - 1)
    return shared_pages(request, info) + -(-slots // info.page_size)


def shared_pages(request: PreparedRequest, info: EngineInfo) -> int:
    items = *request.arrangement.items, *request.arrangement.lead_ins.values()
    return sum(-(-item.tokens // info.page_size) for item in items)
