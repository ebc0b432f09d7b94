"""One tenant's rows, indexed by name, by span id and by text."""

import time
from bisect import bisect_right
from collections import Counter
from itertools import islice

from affix.actors.registry.interface import Declaration, DeclarationKey, Kind
from affix.engine.text.matching import TextIndex

_LONGEST_NAME_QUOTED = 256


class NotFoundError(LookupError):
    """The tenant has no such schema, span, collection or document."""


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
        self._shelves: dict[tuple[Kind, str], Shelf] = {}
        self._users: dict[str, list[Declaration]] = {}

    def shelf(self, kind: Kind, collection: str = "") -> Shelf:
        return self._shelves.get((kind, collection)) or Shelf()

    def get(self, kind: Kind, name: str) -> Declaration | None:
        return self.shelf(*_shelf_of(kind, name)).rows.get(name)

    def users(self, span_id: str) -> tuple[Declaration, ...]:
        return tuple(self._users.get(span_id, ()))

    def owner(self, row: Declaration) -> Declaration | None:
        """The row whose settings apply to this one, unless it has expired."""
        if row.kind == "document":
            return alive(self.get("collection", split_name(row.name)[0]))
        return alive(row)

    def add(self, row: Declaration) -> None:
        place = _shelf_of(row.kind, row.name)
        self._shelves.setdefault(place, self.shelf(*place)).add(row)
        self.usage.update(usage(row))
        for span_id in row.span_ids:
            if _is_plain(row) and not self._has_text(span_id):
                self.texts.add(row.text)
            self._users.setdefault(span_id, []).append(row)

    def remove(self, row: Declaration) -> list[str]:
        """Returns the span ids that no row uses any more."""
        place = _shelf_of(row.kind, row.name)
        self._shelves[place].remove(row)
        if not self._shelves[place].rows:
            del self._shelves[place]
        self.usage.subtract(usage(row))
        for span_id in row.span_ids:
            self._users[span_id].remove(row)
            if _is_plain(row) and not self._has_text(span_id):
                self.texts.remove(row.text)
            if not self._users[span_id]:
                del self._users[span_id]
        return [span_id for span_id in row.span_ids if span_id not in self._users]

    def _has_text(self, span_id: str) -> bool:
        return any(map(_is_plain, self._users.get(span_id, ())))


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
    raise missing(key)


def missing(key: DeclarationKey) -> NotFoundError:
    return NotFoundError(f"there is no {key.kind} {key.name[:_LONGEST_NAME_QUOTED]!r}")


def _shelf_of(kind: Kind, name: str) -> tuple[Kind, str]:
    return kind, split_name(name)[0] if kind == "document" else ""


def _is_plain(row: Declaration) -> bool:
    return row.kind in ("span", "document")
