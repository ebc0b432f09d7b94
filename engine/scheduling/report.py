"""Works out how much of a request's prompt was reused, and from where."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from affix.engine.decoding.sequence import SequenceState
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import ReuseReport, Source, SpanUse
from affix.kvstore.device.cache import Resident


def reuse_report(sequence: SequenceState, page_size: int) -> tuple[ReuseReport, Counter[str]]:
    """The report, and its cached tokens by tier."""
    layout, anchors = sequence.request.layout, sequence.anchors.all
    hits: Counter[str] = Counter()
    anchor_rows = sequence.chain.anchor_rows
    prompt_rows, cached_rows = sequence.arrangement.private_tokens + len(anchor_rows), 0
    for resident in sequence.prefix:
        source = _source(resident, sequence)
        rows = min(page_size, prompt_rows - cached_rows)
        if source == "computed" or not rows:
            break
        hits[source] += rows
        cached_rows += rows
    cached_anchors = bisect_left(anchor_rows, cached_rows)
    prefix_tokens = cached_rows - cached_anchors

    resident_at = _residents_by_index(sequence)
    spans: list[SpanUse] = []
    last_slice: dict[str, tuple[int, Shared]] = {}
    index = 0
    for segment in layout.segments:
        if isinstance(segment, Shared):
            source = _source(resident_at[index], sequence) if index in resident_at else "computed"
            if source != "computed":
                recomputed = bisect_left(anchors, index + len(segment)) - bisect_left(
                    anchors, index
                )
                hits[source] += len(segment) - recomputed
            place, before = last_slice.get(segment.span_id, (0, None))
            if before and before.encoding == segment.encoding and before.end <= segment.start:
                spans[place] = replace(spans[place], tokens=spans[place].tokens + len(segment))
            else:
                place = len(spans)
                spans.append(SpanUse(segment.span_id, len(segment), source))
            last_slice[segment.span_id] = place, segment
        index += len(segment)
    report = ReuseReport(
        len(layout), hits.total(), prefix_tokens, anchors, tuple(spans), cached_anchors
    )
    return report, hits


def _source(resident: Resident, sequence: SequenceState) -> Source:
    was_here = resident.ready_at is not None and resident.ready_at < sequence.arrival
    return "device" if was_here else resident.origin


def _residents_by_index(sequence: SequenceState) -> dict[int, Resident]:
    residents, index = {}, 0
    for segment in sequence.arrangement.segments:
        if isinstance(segment, Shared):
            residents[index] = sequence.spans[sequence.arrangement.keys[segment]]
        index += len(segment)
    return residents
