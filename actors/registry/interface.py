"""What a registry stores, and the methods that each kind has."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, Protocol

FIRST_FORMAT = 1
LATEST_FORMAT = 2
"""Adds collections, `lead_in` and `match`. A registry keeps the lowest that holds its rows."""
JOURNAL_LENGTH = 64

Kind = Literal["schema", "span", "collection", "document"]


class RegistryError(OSError):
    """The registry can't be reached, or can't be read."""


class DeclarationKey(NamedTuple):
    tenant: str
    kind: Kind
    name: str


@dataclass(frozen=True, slots=True)
class Declaration:
    """Something that a tenant has declared: one row of the registry."""

    tenant: str
    kind: Kind
    name: str
    """A schema's or a collection's name, a span's id, or `collection/name` for a document."""
    text: str
    span_ids: tuple[str, ...] = ()
    tokens: int = 0
    created: float = 0.0
    expires: float | None = None
    """Unix time, like `created`."""
    pinned_salts: tuple[str, ...] = ()
    """The cache salts under which its KV is pinned."""
    lead_in: str | None = None
    """A span's or a collection's own. A schema's is in its text."""
    match: bool = False
    """Whether its text becomes a span wherever a prompt holds it."""

    # The rest are a collection's alone.
    anchor_ratio: float | None = None
    anchor_depth: float | None = None
    salt: str = ""
    """The one that it is warmed and pinned under."""
    warm: bool = False
    edition: str = ""
    """New with each change to it or to its documents."""

    @property
    def key(self) -> DeclarationKey:
        return DeclarationKey(self.tenant, self.kind, self.name)

    @property
    def pinned(self) -> bool:
        return bool(self.pinned_salts)

    @property
    def characters(self) -> int:
        return len(self.text) + len(self.lead_in or "")

    @property
    def format(self) -> int:
        """The oldest that can hold it."""
        first = self.kind in ("schema", "span") and self.lead_in is None and not self.match
        return FIRST_FORMAT if first else LATEST_FORMAT

    def to_json(self) -> str:
        values = {name: getattr(self, name) for name in _FIRST_FIELDS}
        for name, default in _LATER_FIELDS.items():
            if getattr(self, name) != default:
                values[name] = getattr(self, name)
        return json.dumps(values)

    @classmethod
    def from_json(cls, stored: str) -> "Declaration":
        try:
            values = json.loads(stored)
            for name in ("span_ids", "pinned_salts"):
                values[name] = tuple(values[name])
            return cls(**values)
        except (ValueError, TypeError, KeyError) as error:
            raise RegistryError(f"the registry holds a damaged row: {error!r}") from error


_FIRST_FIELDS = [field.name for field in fields(Declaration)[:9]]
_LATER_FIELDS = {field.name: field.default for field in fields(Declaration)[9:]}

Changes = Mapping[DeclarationKey, Declaration | None]
"""The rows to store. None deletes one."""

Release = tuple[str, str]
"""A tenant, and a span id that one of its rows has stopped using."""


class Written(NamedTuple):
    """One write: the revision that it made, and the rows that it touched."""

    revision: str
    keys: list[DeclarationKey]


class Meeting(NamedTuple):
    leader: str
    notes: dict[str, str]
    """By member."""


class Registry(Protocol):
    """Rows under one revision, a random token that every write replaces.

    Readers keep a copy of the rows and compare revisions. Methods block, are safe to call from
    threads, and raise `RegistryError`.
    """

    def revision(self) -> str:
        """Empty before the first write."""

    def versions(self) -> tuple[str, dict[DeclarationKey, str]]:
        """The revision, and the one at which each row was written, as of one moment."""

    def read(self, keys: Sequence[DeclarationKey]) -> list[Declaration]:
        """Those of the rows that exist."""

    def write(
        self, changes: Changes, revision: str, released: Sequence[Release] = ()
    ) -> str | None:
        """Durably makes all of the changes or none, and returns the new revision.

        Changes nothing and returns None if the registry is no longer at `revision`.
        """

    def written_after(self, revision: str) -> Written | None:
        """The write that followed a revision, if it is among the last few."""

    def releases(self) -> dict[Release, str]:
        """Those whose KV may still be held, each with the revision that released it."""

    def settle(self, releases: Mapping[Release, str]) -> None:
        """Forgets them, unless they have been released again since."""

    def meet(self, group: str, member: str, note: str, seconds: float) -> Meeting:
        """Keeps a member in a group for this long. A leader leads for as long as it stays."""

    # Responses are kept apart from the rows: no reader copies them, and they change no revision.

    def keep_response(self, tenant: str, id: str, text: str, seconds: float, budget: int) -> None:
        """Drops the tenant's that are due to expire first, until they take `budget` bytes."""

    def response(self, tenant: str, id: str) -> str | None: ...

    def forget_response(self, tenant: str, id: str) -> None: ...

    def close(self) -> None: ...


def format_for(changes: Changes) -> int:
    return max((row.format for row in changes.values() if row), default=FIRST_FORMAT)


def check_format(found: object, where: str) -> None:
    if str(found) not in map(str, range(FIRST_FORMAT, LATEST_FORMAT + 1)):
        raise RegistryError(
            f"the registry at {where} has format {found}, "
            f"and this version reads formats {FIRST_FORMAT} to {LATEST_FORMAT}"
        )
