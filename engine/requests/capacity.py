"""Whether a request fits one engine's pool. Replicas' pools may differ, so each checks its own."""

from collections.abc import Iterable
from dataclasses import replace

from affix.engine.errors import ContextLengthError, RequestError
from affix.engine.requests.arrangement import PreparedRequest, least_generated
from affix.engine.requests.layout import Shared
from affix.engine.status import EngineInfo


def check_capacity(request: PreparedRequest, info: EngineInfo) -> PreparedRequest:
    """Returns the request with `max_tokens` filled in, or raises `RequestError`."""
    check_span_capacity(request.arrangement.shared, info)
    pages = _pages_needed(request, info)
    if pages > info.pages:
        raise ContextLengthError(
            f"The request needs {pages} pages of {info.page_size} tokens, but the device cache has "
            f"{info.pages}. Shorten it, lower max_tokens, or raise --device-cache."
        )
    _check_pass("The request", private_slots(request, least_generated(request, info)), info)
    if request.sampling.max_tokens is not None:
        return request
    most = least_generated(request, info)
    if not info.bidirectional:
        most += (info.pages - pages) * info.page_size
        most = min(most, info.max_model_len - request.layout.extent)
    return replace(request, sampling=replace(request.sampling, max_tokens=most))


def fits(request: PreparedRequest, info: EngineInfo) -> bool:
    return _pages_needed(request, info) <= info.pages


def check_span_capacity(spans: Iterable[Shared], info: EngineInfo) -> None:
    size = info.page_size
    slots = info.pages * size
    for span in spans:
        lead_in_slots = -(-span.encoding.offset // size) * size
        if (tokens := lead_in_slots + len(span.encoding.tokens)) > slots:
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
    arrangement = request.arrangement
    sizes = [item.tokens for item in (*arrangement.items, *arrangement.lead_ins.values())]
    sizes.append(private_slots(request, least_generated(request, info) + info.causal_block - 1))
    return sum(-(-size // info.page_size) for size in sizes)
