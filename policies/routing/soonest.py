"""The default routing policy: the lowest predicted time to first token."""

from itertools import accumulate, islice, takewhile

from affix.policies.costs import Costs
from affix.policies.interface import Key
from affix.policies.routing.views import (
    Choice,
    Demand,
    FleetView,
    Piece,
    ReplicaView,
    Router,
    prompt_tokens,
)

# A running request takes about this many tokens' worth of each prefill step.
_TOKENS_PER_REQUEST = 8
# Bringing a token onto a device pushes out another, and costs a later request this share of
# computing it. Without the charge, a cheap host tier has every replica hold the same spans.
_DISPLACEMENT = 0.3
# But where a token comes from a lower tier, so will the one that it pushes out. The charge is then
# at most this many such loads, or a request would queue for a device hit that saves little.
_RELOADS = 3
# Popularity is counted over about this many uses of spans.
_POPULARITY_WINDOW = 1 << 14

_Weighed = list[tuple[Key, float, float]]


class Soonest(Router):
    """Adds queued work, tokens to compute, loads from other tiers, and what those displace.

    Requests in flight on a span share the cost of another copy, so a hot span spreads. A copy of
    a rare span is the most wasteful, so a request tends to go where its rarest span is.
    """

    takes_shortlist = True

    def __init__(self) -> None:
        self._uses: dict[Key, int] = {}
        self._total_uses = 0

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        self._count(request)
        prefix = [self._weigh(page, fleet) for page in request.prefix]
        spans = [self._weigh(span, fleet) for span in request.spans]
        wants = _Wants(prefix, spans, fleet.costs)
        mean_intake = sum([replica.intake for replica in fleet.replicas]) / len(fleet.replicas)
        best, lowest, saved_by_best, most_saved = fleet.replicas[0], float("inf"), 0.0, 0.0
        for replica in fleet.replicas:
            saved, spared = wants.benefit(replica)
            # From 0.5 to 1.5: new text goes where least has been coming in.
            pressure = 0.5 + replica.intake / (replica.intake + mean_intake + 1)
            queued = replica.queued_tokens + _TOKENS_PER_REQUEST * replica.requests
            cost = queued - saved + pressure * (wants.displaced - spared)
            if cost < lowest or (cost == lowest and replica.intake < best.intake):
                best, lowest, saved_by_best = replica, cost, saved + spared
            if saved + spared > most_saved:
                most_saved = saved + spared
        if most_saved - saved_by_best > 0.25 * wants.displaced:
            return Choice(best, "spread")
        found = best.found(request)
        if sum(found.values()) <= 0.1 * prompt_tokens(request):
            return Choice(best, "load")
        return Choice(best, max(found, key=found.__getitem__))

    def _count(self, request: Demand) -> None:
        for span in request.spans:
            self._uses[span.key] = self._uses.get(span.key, 0) + 1
        self._total_uses += len(request.spans)
        if self._total_uses > _POPULARITY_WINDOW:
            self._uses = {key: uses // 2 for key, uses in self._uses.items() if uses > 1}
            self._total_uses = sum(self._uses.values())

    def _weigh(self, piece: Piece, fleet: FleetView) -> tuple[Key, float, float]:
        tokens = piece.tokens / max(1, fleet.readers.get(piece.key, 0))
        popularity = self._uses.get(piece.key, 0) * len(self._uses) / (self._total_uses or 1)
        return piece.key, tokens, _DISPLACEMENT * tokens * 2 / (1 + popularity)


class _Wants:
    """A request's pieces: each one's key, tokens to get, and tokens' worth of displacement."""

    def __init__(self, prefix: _Weighed, spans: _Weighed, costs: Costs) -> None:
        rates = costs.seconds_per_token()
        self.displaced = sum(charge for _, _, charge in prefix + spans)
        self._savings = {place: 1 - rate / rates["computed"] for place, rate in rates.items()}
        self._spared = {
            place: max(0.0, 1 - _RELOADS * (1 - saving) / _DISPLACEMENT)
            for place, saving in self._savings.items()
        }
        self._prefix = prefix
        self._spans = spans
        self._keys = [key for key, _, _ in prefix]
        self._tokens_before = [0.0, *accumulate(tokens for _, tokens, _ in prefix)]
        self._charge_before = [0.0, *accumulate(charge for _, _, charge in prefix)]

    def benefit(self, replica: ReplicaView) -> tuple[float, float]:
        """In tokens: the computing that its tiers save, and the displacement that they spare."""
        # Every replica may hold a long opening, so that much is matched without a Python loop.
        held = len([*takewhile(replica.device.__contains__, self._keys)])
        saved, spared = self._tokens_before[held], self._charge_before[held]
        for pieces in islice(self._prefix, held, None), self._spans:
            for key, tokens, charge in pieces:
                place = replica.locate(key)
                if place == "computed" and pieces is not self._spans:
                    break
                spared += charge * self._spared[place]
                saved += tokens * self._savings[place]
        return saved, spared
