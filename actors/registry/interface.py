"""What a registry stores, and the methods that each kind has."""

import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, Protocol

FORMAT = 4
JOURNAL_LENGTH = 64
RESPONSE_OVERHEAD = 512
"""The bytes that a stored response counts for besides its text."""

Kind = Literal["schema", "span", "collection", "document", "adapter"]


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

    # These are a collection's alone.
    anchor_ratio: float | None = None
    anchor_depth: float | None = None
    salt: str = ""
    """The one that it is warmed and pinned under."""
    warm: bool = False
    edition: str = ""
    """New with each change to it or to its documents."""

    image: bool = False
    """A document's `text` is then a data URL. Since format 4."""

    @property
    def key(self) -> DeclarationKey:
        return DeclarationKey(self.tenant, self.kind, self.name)

    @property
    def pinned(self) -> bool:
        return bool(self.pinned_salts)

    @property
    def stored_bytes(self) -> int:
        """Roughly, with its keys and a database's overhead."""
        varying = self.text, self.lead_in, self.span_ids, self.pinned_salts, self.salt
        return len(json.dumps(varying)) * 9 // 8 + 3 * len(json.dumps(self.key)) + 512

    def to_json(self) -> str:
        values = ((field, getattr(self, field.name)) for field in _FIELDS)
        return json.dumps({field.name: value for field, value in values if value != field.default})

    @classmethod
    def from_json(cls, stored: str) -> "Declaration":
        try:
            values = json.loads(stored)
            for name in ("span_ids", "pinned_salts"):
                values[name] = tuple(values.get(name, ()))
            return cls(**values)
        except (ValueError, TypeError, AttributeError) as error:
            raise RegistryError(f"the registry holds a damaged row: {error!r}") from error


_FIELDS = fields(Declaration)

Changes = Mapping[DeclarationKey, Declaration | None]
"""The rows to store. None deletes one."""

Declared = Callable[[str, Iterable[str]], Awaitable[Collection[str]]]
"""Those of a tenant's span ids that some row uses."""

Release = tuple[str, str]
"""A tenant, and a span id that one of its rows has stopped using, or a deleted response's id."""


class Written(NamedTuple):
    """One write: the revision that it made, and the rows that it touched."""

    revision: str
    keys: list[DeclarationKey]


class Members(NamedTuple):
    leader: str
    notes: dict[str, str]
    """By member."""


class StoredResponse(NamedTuple):
    id: str
    previous: str
    """The id of the response that it goes on from, if any."""
    turn: str
    """What later responses read of it. Empty once it is deleted."""
    envelope: str
    """The rest."""


class Space(NamedTuple):
    used: int
    capacity: int

    @classmethod
    def of(cls, used: int, limit: int) -> "Space":
        """A fifth is left for writes under way, and for the database's other users."""
        return cls(used, limit * 4 // 5)

    @property
    def free(self) -> int:
        return self.capacity - self.used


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

    def heartbeat(self, group: str, member: str, note: str, seconds: float) -> Members:
        """Keeps a member in a group for this long. A leader leads for as long as it stays."""

    # Responses are kept apart from the rows: no reader copies them, and they change no revision.

    def keep_response(
        self, tenant: str, response: StoredResponse, expiries: Mapping[str, float], budget: int
    ) -> bool:
        """Keeps it, and the others in `expiries`, until then at least. Then trims the tenant's.

        False if one of the others is gone, or it didn't fit itself.
        """

    def responses(self, tenant: str, id: str, earlier: bool = False) -> list[StoredResponse]:
        """That one, if it is kept. `earlier` adds those before it, without their envelopes."""

    def response_links(self, tenant: str) -> dict[str, str]:
        """The `previous` of each that has one."""

    def forget_response(self, tenant: str, id: str, released: Sequence[Release] = ()) -> None:
        """Leaves only its link, so that those after it still reach those before it."""

    def trim_responses(self, budget: int) -> list[int]:
        """Drops the expired, and each tenant's first to expire until they take `budget` bytes.

        Returns the bytes that each tenant has left.
        """

    def space(self) -> Space: ...

    def scrub(self, now: bool = False) -> None:
        """Clears deleted text out of the database's files. Unless `now`, it may put that off."""

    def close(self) -> None: ...


def check_format(found: object, where: str) -> None:
    """0 is a registry that has never been written."""
    if str(found) not in map(str, range(FORMAT + 1)):
        raise RegistryError(
            f"the registry at {where} has format {found}, and this version reads up to {FORMAT}"
        )
