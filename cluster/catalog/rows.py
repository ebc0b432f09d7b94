"""One tenant's rows, indexed by name, by span id and by text, and a request's view of them."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import NamedTuple

from affix.actors.registry.interface import Declaration, DeclarationKey, Kind
from affix.cluster.routing.interface import UnavailableError
from affix.engine.errors import RequestError
from affix.engine.requests.layout import Layout, Shared
from affix.engine.status import EngineInfo
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.excerpts import DocumentIndex, with_excerpts
from affix.engine.text.matching import TextIndex
from affix.engine.text.parts import Part, SpanEncoding, span_id

_LONGEST_NAME_QUOTED = 256


class NotFoundError(LookupError):
    """The tenant has no such schema, span, collection or document."""


class Match(NamedTuple):
    row: Declaration
    owner: Declaration
    """The row whose settings apply: the same one, or a document's collection."""

    @property
    def part(self) -> Part:
        return Part(self.row.text, span=True, lead_in=self.owner.lead_in)


class Shelf:
    """The rows of one kind or, for documents, of one collection."""

    def __init__(self) -> None:
        self.rows: dict[str, Declaration] = {}
        self.tokens = 0
        self._names: list[str] | None = None
        """Sorted when first needed, so that neither a page nor an edit costs a sort."""

    def page(self, after: str | None = None, limit: int | None = None) -> list[Declaration]:
        """The rows that haven't expired, by name."""
        if self._names is None:
            self._names = sorted(self.rows)
        names = self._names
        first = 0 if after is None else bisect_right(names, after)
        rows = (self.rows[names[index]] for index in range(first, len(names)))
        return list(islice(filter(alive, rows), limit))

    def add(self, row: Declaration) -> None:
        self.rows[row.name] = row
        self.tokens += row.tokens
        self._names = None

    def remove(self, row: Declaration) -> None:
        del self.rows[row.name]
        self.tokens -= row.tokens
        self._names = None


class TenantRows:
    """The event loop changes it. `get`, `users` and `texts` may be read from any thread."""

    def __init__(self) -> None:
        self.usage = Counter[str]()
        self.texts = TextIndex()
        """Of all spans and documents, so that turning `match` on or off rebuilds nothing."""
        self.documents = DocumentIndex()
        self._shelves: dict[tuple[Kind, str], Shelf] = {}
        self._users: dict[str, list[Declaration]] = {}

    def shelf(self, kind: Kind, collection: str = "") -> Shelf:
        return self._shelves.get((kind, collection)) or Shelf()

    def get(self, kind: Kind, name: str) -> Declaration | None:
        return self.shelf(*_shelf_of(kind, name)).rows.get(name)

    def users(self, id: str) -> tuple[Declaration, ...]:
        return tuple(self._users.get(id, ()))

    def matches(self, id: str) -> Iterator[Match]:
        """The rows that use a span id, and haven't expired."""
        for row in self.users(id) or filter(None, [self.get("span", id)]):
            collection = row.kind == "document" and split_name(row.name)[0]
            if owner := alive(self.get("collection", collection) if collection else row):
                yield Match(row, owner)

    def best_match(self, *texts: str) -> Match | None:
        """Of the spans and documents with one of these texts, every request takes the same."""
        plain = (m for text in texts for m in self.matches(span_id(text)) if _is_plain(m.row))
        return min(plain, key=_precedence, default=None)

    def add(self, row: Declaration) -> None:
        place = _shelf_of(row.kind, row.name)
        self._shelves.setdefault(place, self.shelf(*place)).add(row)
        self.usage.update(usage(row))
        for id in row.span_ids:
            if _is_plain(row) and not self._has_text(id):
                self.texts.add(row.text)
            if row.kind == "document" and not row.image and id not in self.documents.texts:
                self.documents.add(id, row.text)
            self._users.setdefault(id, []).append(row)

    def remove(self, row: Declaration) -> list[str]:
        """Returns the span ids that no row uses any more."""
        place = _shelf_of(row.kind, row.name)
        self._shelves[place].remove(row)
        if not self._shelves[place].rows:
            del self._shelves[place]
        self.usage.subtract(usage(row))
        for id in row.span_ids:
            self._users[id].remove(row)
            if _is_plain(row) and not self._has_text(id):
                self.texts.remove(row.text)
            last = all(each.kind != row.kind for each in self._users[id])
            if row.kind == "document" and not row.image and last:
                self.documents.remove(id)
            if not self._users[id]:
                del self._users[id]
        return [id for id in row.span_ids if id not in self._users]

    def _has_text(self, id: str) -> bool:
        return any(map(_is_plain, self._users.get(id, ())))


@dataclass(frozen=True, slots=True)
class DeclaredText:
    """A `Matcher`, for any thread. With `everything`, it also finds text that lacks `match`."""

    rows: TenantRows
    everything: bool
    found: dict[str, Match] = field(default_factory=dict)
    """By span id."""

    def __call__(self, text: str) -> Iterator[tuple[int, Part]]:
        for start, match in self.rows.texts.find(text, self._accept):
            yield start, self.found.setdefault(match.row.span_ids[0], match).part

    def excerpts(
        self,
        prompts: PromptBuilder,
        info: EngineInfo,
        span_encoding: SpanEncoding | None,
        lead_in: str | None,
        most_spans: int,
        layout: Layout,
    ) -> Layout:
        """With the parts of documents that the rest of it holds."""

        @cache
        def document(id: str) -> Match | None:
            holders = (match for match in self.rows.matches(id) if match.row.kind == "document")
            match = min(holders, key=_precedence, default=None)
            return match if match and (match.owner.match or self.everything) else None

        def windows(id: str) -> list[Shared]:
            if not (match := document(id)):
                return []
            owner = self.found.setdefault(id, match).owner
            framing = prompts.framings.declared(span_encoding, lead_in, owner.lead_in)
            return prompts.windows(match.row.text, framing, info.max_model_len)

        if not (index := self.rows.documents).texts:
            return layout
        pool = info.pages * info.page_size
        return with_excerpts(layout, index, prompts.speller, document, windows, most_spans, pool)

    def _accept(self, text: str) -> Match | None:
        match = self.rows.best_match(text)
        return match if match and (match.owner.match or self.everything) else None


@dataclass(frozen=True, slots=True)
class TenantView:
    """What a request may look up, after one check of the registry."""

    rows: TenantRows
    info: EngineInfo
    current: bool
    """False in an outage, when a row that isn't here may exist all the same."""

    def get(self, kind: Kind, name: str) -> Declaration:
        if row := alive(self.rows.get(kind, name)):
            return row
        raise self._missing(kind, name)

    def by_id(self, id: str) -> Match:
        """A span if there is one, else a document, else a schema."""
        order = ("span", "document", "schema")
        if matches := [*self.rows.matches(id)]:
            return min(matches, key=lambda each: (order.index(each.row.kind), each.row.name))
        raise self._missing("span", id)

    def by_name(self, collection: str, name: str) -> Match:
        owner = self.get("collection", collection)
        return Match(self.get("document", f"{collection}/{name}"), owner)

    def by_text(self, text: str) -> Match | None:
        """The span or document with this text, outer whitespace aside."""
        return self.rows.best_match(*{text, text.strip()})

    def by_pixels(self, id: str) -> Match | None:
        return min(self.rows.matches(id), key=_precedence, default=None)

    def known(self, ids: Iterable[str]) -> tuple[str, ...]:
        """Those of the span ids that some row uses."""
        return tuple(sorted(filter(self.rows.users, set(ids))))

    def matcher(self, everything: bool = False) -> DeclaredText | None:
        """None if there is nothing to match."""
        wanted = matchable(self.info) and self.rows.usage["texts" if everything else "matching"]
        return DeclaredText(self.rows, everything) if wanted else None

    def _missing(self, kind: Kind, name: str) -> Exception:
        return (
            missing(kind, name) if self.current else UnavailableError("the registry is unavailable")
        )


def matchable(info: EngineInfo) -> bool:
    return info.movable_spans and not info.absolute_positions


def check_matchable(info: EngineInfo) -> None:
    if not matchable(info):
        raise RequestError(
            "match needs a model whose spans can move, and this one's KV is good at one position"
        )


def usage(row: Declaration | None) -> dict[str, int]:
    """What it counts for, towards a tenant's limits and in deciding whether to match."""
    if row is None:
        return {}
    return {
        "documents" if row.kind == "document" else "schemas, spans and collections": 1,
        "characters": len(row.text) + len(row.lead_in or ""),
        "bytes": row.stored_bytes,
        "matching": row.match,
        "texts": _is_plain(row),
    }


def document_key(tenant: str, collection: str, name: str) -> DeclarationKey:
    return DeclarationKey(tenant, "document", f"{collection}/{name}")


def split_name(name: str) -> tuple[str, str]:
    """A document row's collection, whose name has no slash, and the document's own name."""
    collection, _, own = name.partition("/")
    return collection, own


def alive(row: Declaration | None) -> Declaration | None:
    return row if row and (row.expires is None or row.expires > time.time()) else None


def required(key: DeclarationKey, row: Declaration | None) -> Declaration:
    if found := alive(row):
        return found
    raise missing(key.kind, key.name)


def missing(kind: Kind, name: str) -> NotFoundError:
    return NotFoundError(f"there is no {kind} {name[:_LONGEST_NAME_QUOTED]!r}")


def _precedence(match: Match) -> tuple[int, int, DeclarationKey]:
    return -match.owner.match, -len(match.row.text), match.row.key


def _shelf_of(kind: Kind, name: str) -> tuple[Kind, str]:
    return kind, split_name(name)[0] if kind == "document" else ""


def _is_plain(row: Declaration) -> bool:
    return row.kind in ("span", "document") and not row.image
