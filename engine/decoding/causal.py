"""Left-to-right decoding."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from affix.engine.attention.interface import Indices
from affix.engine.decoding.canvas import Canvas, anchored_context
from affix.engine.decoding.passes import Context, ForwardPass, Grants, Program
from affix.engine.decoding.sequence import Scoring, SequenceState, Submission
from affix.engine.decoding.speculation import DecodePass, Draft
from affix.engine.execution.plan import Logits, ReadLogits, Sampled, Score, Scored
from affix.engine.requests.outputs import DraftCounts
from affix.engine.status import Counters
from affix.kvstore.device.cache import PageTable


class CausalMode:
    def decode(self, sequence: SequenceState) -> Program[None]:
        answer = sequence.answer
        generated = np.zeros(answer.max_tokens, np.int64)
        generated[: len(answer.tokens)] = answer.tokens
        context = yield from anchored_context(sequence, Canvas(sequence, generated, causal=True))
        prompt_rows = context.row_at(sequence.request.layout.prompt_end)
        if sequence.scoring:
            yield from _score(sequence.scoring, context, prompt_rows)
            answer.finish()
        else:
            yield from _generate(sequence, context, prompt_rows + len(answer.tokens))

    def encode(self, pages: PageTable, tokens: Indices, positions: Indices) -> ForwardPass:
        return ForwardPass(Context(pages, tokens, positions, causal=True), 0, len(tokens))

    def reserved_tokens(self, sequence: SequenceState) -> int:
        return sequence.answer.max_tokens if sequence.scoring else len(sequence.answer.tokens)

    def spare_pages(self, running: int) -> int:
        """One each, which keeps a newcomer from being preempted at once."""
        return running

    def fill_step(self, running: Sequence[SequenceState], budget: int) -> Grants:
        """Tenants get equal shares."""
        passes = {tenant: _awaited(own) for tenant, own in by_tenant(running).items()}
        wanted = {tenant: sum(ready.rows for ready in own) for tenant, own in passes.items()}
        grants: dict[ForwardPass, int] = {}
        for tenant, share in equal_shares(wanted, budget).items():
            grants |= _shortest_first(passes[tenant], share)
        return {ready: ready.computable(rows) for ready, rows in grants.items()}

    def count_step(self, grants: Grants, seconds: float, counters: Counters) -> None:
        """It has no counters of its own."""


def _awaited(running: Sequence[SequenceState]) -> dict[ForwardPass, Submission]:
    passes = ((ready, each.submission) for each in running for ready in each.awaited_passes)
    return {ready: submission for ready, submission in passes if ready.computable(1)}


def _shortest_first(passes: Mapping[ForwardPass, Submission], budget: int) -> Grants:
    """So decoding and cached prompts never wait for a long prefill, or for many short ones.

    The oldest prefill keeps a quarter of the budget, so it can't starve.
    """
    quarter, totals = budget // 4, Counter[Submission]()
    for ready, submission in passes.items():
        totals[submission] += ready.rows

    def length(ready: ForwardPass) -> tuple[int, int]:
        total = totals[passes[ready]]
        return (min(total, quarter) if ready.rows == 1 else total), ready.rows

    rows = dict.fromkeys(passes, 0)
    if oldest := next((ready for ready in rows if ready.rows > 1), None):
        rows[oldest] = min(oldest.rows, quarter)
        budget -= rows[oldest]
    for ready in sorted(rows, key=length):
        granted = min(ready.rows - rows[ready], budget)
        rows[ready] += granted
        budget -= granted
    return {ready: count for ready, count in rows.items() if count}


def _generate(sequence: SequenceState, context: Context, rows: int) -> Program[None]:
    """Prefills the `rows` that are known, a preempted request's output included, then goes on."""
    answer, sampling = sequence.answer, sequence.sampling
    top = None if answer.tokens else sequence.request.sampling.prompt_logprobs
    scores = [] if top is None else [Score(np.arange(rows - 1), context.tokens[1:rows], top)]
    step = ForwardPass(context, context.computed, rows, [*scores, sampling.sample(rows - 1)])
    yield step
    if scores:
        scored = step.readings(Scored)
        answer.pending.prompt_logprobs = [each for part in scored for each in part.logprobs]
    if not answer.max_tokens:
        answer.finish()
        return

    draft = Draft([])
    while True:
        rows += _accept(sequence, context, rows, step.readings(Sampled), draft)
        context.computed = rows  # What lies beyond is a rejected draft's, and is written over.
        if answer.finished:
            return
        context.tokens[rows] = answer.tokens[-1]
        step = decoding = DecodePass(context, rows, rows + 1, [sampling.sample(rows)])
        rows += 1
        yield step
        draft = decoding.draft


def _accept(
    sequence: SequenceState, context: Context, row: int, drawn: Sequence[Sampled], draft: Draft
) -> int:
    """Takes tokens up to the first that wasn't drafted. Returns how many came before it."""
    answer, sampling, accepted = sequence.answer, sequence.sampling, 0
    for token, logprob in drawn:
        sampling.record(token)
        sequence.chain.extend([token], int(context.positions[row + accepted]))
        answer.push(token, logprob, last=sampling.complete)
        if answer.finished or draft.tokens[accepted : accepted + 1] != [token]:
            break
        accepted += 1
    if draft.tokens:
        counts = DraftCounts(accepted, len(draft.tokens) - accepted)
        answer.pending.drafts += counts
        answer.pending.predicted += counts if draft.predicted else DraftCounts()
    return accepted


def _score(scoring: Scoring, context: Context, prompt_rows: int) -> Program[None]:
    forced = scoring.continuation
    context.tokens[prompt_rows : prompt_rows + len(forced)] = forced
    rows = np.arange(prompt_rows - 1, prompt_rows - 1 + max(1, len(forced)))
    prefill = ForwardPass(context, context.computed, int(rows[-1]) + 1, [ReadLogits(rows)])
    yield prefill
    scoring.logits = prefill.readings(Logits)


def by_tenant(sequences: Iterable[SequenceState]) -> dict[str, list[SequenceState]]:
    groups: dict[str, list[SequenceState]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.submission.tenant, []).append(sequence)
    return groups


def equal_shares(wanted: Mapping[str, int], budget: int) -> dict[str, int]:
    """What one tenant leaves of its share goes to the others."""
    shares = {}
    for done, tenant in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[tenant] = min(wanted[tenant], budget // (len(wanted) - done))
        budget -= shares[tenant]
    return shares
