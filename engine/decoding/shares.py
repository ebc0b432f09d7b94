"""Dividing a step among tenants."""

from collections.abc import Iterable, Mapping

from affix.engine.decoding.sequence import SequenceState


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


def in_turns(sequences: Iterable[SequenceState]) -> list[SequenceState]:
    """Tenants alternate, as do a tenant's submissions. Whoever was served longest ago leads."""
    tenants = []
    for own in by_tenant(sorted(sequences, key=lambda each: each.last_step)).values():
        submissions: dict[object, list[SequenceState]] = {}
        for sequence in own:
            submissions.setdefault(sequence.submission, []).append(sequence)
        tenants.append(_alternate(submissions.values()))
    return _alternate(tenants)


def _alternate(groups: Iterable[list[SequenceState]]) -> list[SequenceState]:
    ordered = sorted(groups, key=lambda group: max(each.last_step for each in group))
    places = [(place, each) for group in ordered for place, each in enumerate(group)]
    return [each for _, each in sorted(places, key=lambda pair: pair[0])]
