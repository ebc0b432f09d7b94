"""Divides one step's token budget among the passes that are ready."""

from collections.abc import Sequence

from affix.engine.decoding.passes import Pass
from affix.engine.execution.executor import Chunk


def causal_step(passes: Sequence[Pass], budget: int) -> list[Chunk]:
    """Shortest first, so decoding and cached prompts never wait for a long prefill.

    `passes` are oldest first. The oldest prefill keeps a quarter of the budget, so it can't starve.
    """
    rows = dict.fromkeys(passes, 0)
    if oldest := next((work for work in passes if work.rows > 1), None):
        rows[oldest] = min(oldest.rows, budget // 4)
        budget -= rows[oldest]
    for work in sorted(passes, key=lambda work: work.rows):
        granted = min(work.rows - rows[work], budget)
        rows[work] += granted
        budget -= granted
    return [Chunk(work, count) for work, count in rows.items() if count]


def diffusion_step(encodings: Sequence[Pass], passes: Sequence[Pass], budget: int) -> list[Chunk]:
    """Recomputes go first, so their requests rejoin the others' block passes promptly.

    `passes` have waited longest first. A bidirectional pass can't be split, so one may exceed
    the budget alone.
    """
    ready = encodings or [work for work in passes if work.opens_block] or passes
    chunks: list[Chunk] = []
    for work in ready:
        if work.rows <= budget or not chunks:
            chunks.append(Chunk(work, work.rows))
            budget -= work.rows
    return chunks
