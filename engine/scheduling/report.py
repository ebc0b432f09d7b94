"""Works out how much of a request's prompt was reused, and from where."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from affix.engine.decoding.sequence import SequenceState
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import KeptUse, ReuseReport, Source, SpanUse
from affix.kvstore.device.cache import CachedBlock

_FARTHEST_FIRST: tuple[Source, ...] = ("computed", "disk", "host", "device")


def reuse_report(sequence: SequenceState, page_size: int) -> tuple[ReuseReport, Counter[str]]:
    """The report, and its cached tokens by tier."""
    layout, anchors = sequence.request.layout, sequence.anchors.all
    hits: Counter[str] = Counter()
    anchor_rows = sequence.chain.anchor_rows
    prompt_rows, cached_rows = sequence.arrangement.private_tokens + len(anchor_rows), 0
    for block in sequence.prefix[: sequence.reused_pages]:
        source = _source([block], sequence)
        rows = min(page_size, prompt_rows - cached_rows)
        if source == "computed" or not rows:
            break
        hits[source] += rows
        cached_rows += rows
    cached_anchors = bisect_left(anchor_rows, cached_rows)
    prefix_tokens = cached_rows - cached_anchors

    block_at = _blocks_by_index(sequence)
    starts = list(block_at)
    spans: list[SpanUse] = []
    last_slice: dict[str, tuple[int, Shared]] = {}
    index = 0
    for segment in layout.segments:
        if isinstance(segment, Shared):
            read = starts[bisect_left(starts, index) : bisect_left(starts, index + len(segment))]
            source = _source(block_at[read[0]] if read else (), sequence)
            if source != "computed":
                recomputed = bisect_left(anchors, index + len(segment)) - bisect_left(
                    anchors, index
                )
                hits[source] += len(segment) - recomputed
            place, before = last_slice.get(segment.span_id, (0, None))
            if before and _continues(segment, before):
                spans[place] = replace(spans[place], tokens=spans[place].tokens + len(segment))
            else:
                place = len(spans)
                spans.append(SpanUse(segment.span_id, len(segment), source, segment.excerpt))
            last_slice[segment.span_id] = place, segment
        index += len(segment)
    kept = tuple(_kept_uses(sequence, page_size))
    for use in kept:
        hits[use.source] += use.tokens
    report = ReuseReport(
        len(layout), hits.total(), prefix_tokens, anchors, tuple(spans), cached_anchors, kept
    )
    return report, hits


def _continues(span: Shared, before: Shared) -> bool:
    if span.excerpt or before.excerpt:
        return span.excerpt == before.excerpt and (
            before.encoding != span.encoding or before.end <= span.start
        )
    return before.encoding == span.encoding and before.end <= span.start


def _kept_uses(sequence: SequenceState, page_size: int) -> Iterator[KeptUse]:
    if kept := sequence.kept:
        for start, end, request in kept.runs:
            pages = np.unique(kept.rows.rows[start:end] // page_size).tolist()
            blocks = (sequence.borrowed[kept.rows.pages[page].key] for page in pages)
            # Its pages were filled before it was admitted, even if that was after it arrived.
            source = _source((each for each in blocks if each.origin != "computed"), sequence)
            yield KeptUse(request, start, end - start, "device" if source == "computed" else source)


def _source(blocks: Iterable[CachedBlock], sequence: SequenceState) -> Source:
    """The farthest that any came from."""
    origins = {
        "device" if each.ready_at is not None and each.ready_at < sequence.arrival else each.origin
        for each in blocks
    }
    return next((source for source in _FARTHEST_FIRST if source in origins), "computed")


def _blocks_by_index(sequence: SequenceState) -> dict[int, list[CachedBlock]]:
    blocks, index = {}, 0
    for segment in (sequence.kept.uncut if sequence.kept else sequence.arrangement).segments:
        if isinstance(segment, Shared):
            blocks[index] = sequence.blocks_of(segment)[0]
        index += len(segment)
    return blocks
