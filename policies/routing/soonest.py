"""The default routing policy: the lowest predicted time to first token."""

from affix.policies.routing.views import (
    Choice,
    Demand,
    FleetView,
    Router,
    prompt_tokens,
)

# A running request takes about this many tokens' worth of each prefill step.
_TOKENS_PER_REQUEST = 8
# Bringing a token onto a device pushes out another, and costs a later request this share of
# computing it. Without the charge, a cheap host tier has every replica hold the same spans.
_DISPLACEMENT = 0.15


class Soonest(Router):
    """Adds queued work, tokens to compute, loads from other tiers, and what those displace.

    Requests in flight on a span share the cost of another copy, so a hot span spreads.
    """

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        rates = fleet.costs.seconds_per_token()
        compute = rates["computed"]
        spans = [(span.key, _share(span.tokens, span.key, fleet)) for span in request.spans]
        prefix = [(page.key, _share(page.tokens, page.key, fleet)) for page in request.prefix]
        total = sum(tokens for _, tokens in spans + prefix)
        mean_intake = sum([replica.intake for replica in fleet.replicas]) / len(fleet.replicas)
        best, best_cost, most_held = fleet.replicas[0], float("inf"), 0.0
        held_by_best = 0.0
        for replica in fleet.replicas:
            held = saved = 0.0
            for pieces in prefix, spans:
                for key, tokens in pieces:
                    place = replica.locate(key)
                    if place == "computed" and pieces is prefix:
                        break
                    saved += tokens * (compute - rates[place])
                    if place == "device":
                        held += tokens
            # From 0.5 to 1.5: new text goes where least has been coming in.
            pressure = 0.5 + replica.intake / (replica.intake + mean_intake + 1)
            displaced = _DISPLACEMENT * pressure * (total - held)
            queued = replica.queued_tokens + _TOKENS_PER_REQUEST * replica.requests
            cost = (queued + displaced) * compute - saved
            if cost < best_cost or (cost == best_cost and replica.intake < best.intake):
                best, best_cost, held_by_best = replica, cost, held
            if held > most_held:
                most_held = held
        if most_held - held_by_best > 0.1 * total:
            return Choice(best, "spread")
        return Choice(best, _reason(best.found(request), prompt_tokens(request)))


def _share(tokens: int, key: object, fleet: FleetView) -> float:
    return tokens / max(1, fleet.readers.get(key, 0))


def _reason(found: dict[str, int], tokens: int) -> str:
    """The place that supplies most of the prompt, or "load" if next to nothing is cached."""
    return max(found, key=found.__getitem__) if sum(found.values()) > 0.1 * tokens else "load"
