"""What a registry stores, and the methods that each kind has."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple, Protocol

FORMAT = 1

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

    @property
    def key(self) -> DeclarationKey:
        return DeclarationKey(self.tenant, self.kind, self.name)

    @property
    def pinned(self) -> bool:
        return bool(self.pinned_salts)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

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
    if str(found) != str(FORMAT):
        raise RegistryError(
            f"the registry at {where} has format {found}, and this version reads format {FORMAT}"
        )
