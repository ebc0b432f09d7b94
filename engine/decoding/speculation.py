"""Verifying a draft: each row is sampled with its own keyed draw, so the answer is unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from affix.engine.decoding.drafts import Draft, Drafter
from affix.engine.decoding.interface import Grants
from affix.engine.decoding.passes import ForwardPass
from affix.engine.decoding.sequence import SequenceState

MOST_SPECULATIVE_TOKENS = 64
# Drafting is then hardly ever worth its search.
_HOPELESS_CHANCE = 0.85


@dataclass(eq=False)
class DecodePass(ForwardPass):
    """One row, to which a step with room adds a draft."""

    draft: Draft = field(default_factory=lambda: Draft([]))


@dataclass(frozen=True, slots=True)
class Speculation:
    most_tokens: int
    row_cost: float
    """What one more row adds to a step, as a share of an empty step's time."""

    def add_drafts(
        self,
        grants: Grants,
        running: Sequence[SequenceState],
        budget: int,
        make_room: Callable[[SequenceState, int], bool],
    ) -> Grants:
        """Drafts take only the tokens and pages that nobody else wanted."""
        extended, rows = dict(grants), sum(grants.values())
        # A row pays if it is likelier to give a token than the step's time is, spent as it was.
        least_chance = self.row_cost * rows / (1 + self.row_cost * rows)
        if least_chance > _HOPELESS_CHANCE:
            return grants
        for sequence in running:
            step, answer = sequence.current_pass, sequence.answer
            most = min(self.most_tokens, answer.max_tokens - len(answer.tokens) - 1, budget - rows)
            if not isinstance(step, DecodePass) or step not in grants or most < 1:
                continue
            if sequence.drafter is None:
                sequence.drafter = Drafter(sequence.request, answer.tokens, answer.max_tokens)
            draft = sequence.drafter.draft(most, least_chance)
            samples = sequence.sampling.samples_along(draft.tokens, step.end)
            if samples and make_room(sequence, step.end + len(samples)):
                step.draft = draft._replace(tokens=draft.tokens[: len(samples)])
                step.context.tokens[step.end : step.end + len(samples)] = step.draft.tokens
                step.end, step.readouts = step.end + len(samples), [*step.readouts, *samples]
                extended[step] += len(samples)
                rows += len(samples)
        return extended
