"""What a registry stores, and the methods that each kind has."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, Protocol

FIRST_FORMAT = 1
LATEST_FORMAT = 2
"""Adds `lead_in`. A registry keeps the lowest format that holds all that was written to it."""

Kind = Literal["schema", "span"]


class RegistryError(OSError):
    """The registry can't be reached, or can't be read."""


class DeclarationKey(NamedTuple):
    tenant: str
    kind: Kind
    name: str


@dataclass(frozen=True, slots=True)
class Declaration:
    """A schema or a span that a tenant has declared: one row of the registry."""

    tenant: str
    kind: Kind
    name: str
    """A schema's name, or a span's id."""
    text: str
    span_ids: tuple[str, ...] = ()
    tokens: int = 0
    created: float = 0.0
    expires: float | None = None
    """Unix time, like `created`."""
    pinned_salts: tuple[str, ...] = ()
    """The cache salts under which its KV is pinned."""
    lead_in: str | None = None
    """A span's own. A schema's is in its text."""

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
        return FIRST_FORMAT if self.lead_in is None else LATEST_FORMAT

    def to_json(self) -> str:
        fields = asdict(self)
        if self.format == FIRST_FORMAT:
            del fields["lead_in"]
        return json.dumps(fields)

    @classmethod
    def from_json(cls, stored: str) -> "Declaration":
        try:
            fields = json.loads(stored)
            for name in ("span_ids", "pinned_salts"):
                fields[name] = tuple(fields[name])
            return cls(**fields)
        except (ValueError, TypeError, KeyError) as error:
            raise RegistryError(f"the registry holds a damaged row: {error!r}") from error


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

    def write(self, key: DeclarationKey, row: Declaration | None, revision: str) -> str | None:
        """Durably stores a row, or deletes it, and returns the new revision.

        Changes nothing and returns None if the registry is no longer at `revision`.
        """

    def close(self) -> None: ...


def check_format(found: object, where: str) -> None:
    if str(found) not in map(str, range(FIRST_FORMAT, LATEST_FORMAT + 1)):
        raise RegistryError(
            f"the registry at {where} has format {found}, "
            f"and this version reads formats {FIRST_FORMAT} to {LATEST_FORMAT}"
        )
