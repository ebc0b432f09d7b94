"""Finds a tenant's declared text in the prompts of one request."""

from collections.abc import Iterator
from typing import NamedTuple

from affix.actors.registry.interface import Declaration
from affix.cluster.catalog.rows import TenantRows
from affix.engine.errors import RequestError
from affix.engine.status import EngineInfo
from affix.engine.text.parts import Part, span_id


class Match(NamedTuple):
    row: Declaration
    """A span or a document."""
    owner: Declaration
    """That span again, or the document's collection."""

    @property
    def part(self) -> Part:
        return Part(self.row.text, span=True, lead_in=self.owner.lead_in)


class DeclaredText:
    """A `Matcher`, for any thread. With `everything`, it also finds text that lacks `match`."""

    def __init__(self, rows: TenantRows, everything: bool) -> None:
        self.found: dict[str, Match] = {}
        """By span id."""
        self._rows = rows
        self._everything = everything

    def __call__(self, text: str) -> Iterator[tuple[int, Part]]:
        for start, match in self._rows.texts.find(text, self._accept):
            yield start, self.found.setdefault(match.row.span_ids[0], match).part

    def _accept(self, text: str) -> Match | None:
        match = best_match(self._rows, text)
        return match if match and (match.owner.match or self._everything) else None


def best_match(rows: TenantRows, *texts: str) -> Match | None:
    """Of several rows with one of these texts, every request takes the same."""
    matches = (
        Match(row, owner)
        for text in texts
        for row in rows.users(span_id(text))
        if row.kind != "schema" and (owner := rows.owner(row))
    )
    return min(
        matches, key=lambda m: (not m.owner.match, -len(m.row.text), m.row.key), default=None
    )


def matchable(info: EngineInfo) -> bool:
    return info.movable_spans and not info.absolute_positions


def check_matchable(info: EngineInfo) -> None:
    if not matchable(info):
        raise RequestError(
            "match needs a model whose spans can move, and this one's KV is good at one position"
        )
