"""API keys, and who each one is."""

import hashlib
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import yaml

from affix.policies.formats.text import decode_text, text_before

_KEY = re.compile(r"[!-~]+")
_WORD = re.compile(r"[A-Za-z_$/#]{1,15}")
_TENANT = re.compile(r"\w[\w.@ -]{0,127}")


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    """A user who also sees cluster-wide state."""
    SCRAPE = "scrape"
    """Reads the metrics and nothing else."""


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str
    role: Role


OPERATOR = Caller("", Role.ADMIN)
"""Whoever holds `--api-key`, or reaches a server that has no keys."""


class Keyring:
    def __init__(self, api_key: str | None, keys_file: Path | None) -> None:
        keys = read_keys(keys_file) if keys_file else {}
        if api_key:
            keys.setdefault(api_key.strip(), OPERATOR)
        # Looking up digests takes a time that says nothing about how close a guess was.
        self._callers = {_digest(key.encode()): caller for key, caller in keys.items()}

    def __bool__(self) -> bool:
        return bool(self._callers)

    def identify(self, key: bytes) -> Caller | None:
        return self._callers.get(_digest(key))


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def read_keys(path: Path) -> dict[str, Caller]:
    """Reads YAML or JSON: `KEY: TENANT`, or `KEY: {tenant: TENANT, role: ROLE}`.

    Errors give the line and never quote the file, which is all secrets.
    """
    try:
        return _parse(path.read_bytes())
    except _BadEntryError as error:
        raise ValueError(f"keys file {path}, line {error.line}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"keys file {path}, line {line}: not valid YAML or JSON") from None
    except UnicodeDecodeError as error:
        line = text_before(error).count("\n") + 1
        raise ValueError(
            f"keys file {path}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from None
    except yaml.YAMLError:
        raise ValueError(f"keys file {path} is not UTF-8 or UTF-16 text") from None
    except OSError as error:
        raise ValueError(f"can't read the keys file {path}: {error.strerror}") from None


class _BadEntryError(Exception):
    def __init__(self, node: yaml.Node | None, message: str) -> None:
        super().__init__(message)
        self.line = node.start_mark.line + 1 if node else 1


def _parse(data: bytes) -> dict[str, Caller]:
    # YAML allows neither tabs nor no-break spaces as indentation; editors write both.
    text = decode_text(data).expandtabs(2).replace("\xa0", " ")
    # Nodes, not values: a key such as 0123 or `no` stays as typed, and repeats are seen.
    root = yaml.compose(text, yaml.BaseLoader)
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise _BadEntryError(root, "expected at least one entry of the form `KEY: TENANT`")
    keys: dict[str, Caller] = {}
    for key, value in root.value:
        if not isinstance(key.value, str) or not _KEY.fullmatch(key.value):
            raise _BadEntryError(key, "a key is printable ASCII, without spaces")
        # Or a stray `comment: ...` entry would let in whoever guesses the word.
        if _WORD.fullmatch(key.value):
            raise _BadEntryError(key, "a key can't be a plain word: use a long random string")
        if key.value in keys:
            raise _BadEntryError(key, "this key is listed twice")
        keys[key.value] = _caller(value)
    return keys


def _caller(node: yaml.Node) -> Caller:
    fields = _fields(node)
    try:
        role = Role(fields.get("role", "user").lower())
    except ValueError:
        raise _BadEntryError(node, f"the role must be one of {', '.join(Role)}") from None
    tenant = fields.get("tenant", "")
    if not tenant and role is Role.USER:
        raise _BadEntryError(node, "a user's key needs a tenant")
    if tenant and not _TENANT.fullmatch(tenant):
        raise _BadEntryError(node, "a tenant is up to 128 letters, digits, spaces and . @ _ -")
    return Caller(tenant, role)


def _fields(node: yaml.Node) -> dict[str, str]:
    if isinstance(node, yaml.ScalarNode):
        return {"tenant": _name(node)}
    if not isinstance(node, yaml.MappingNode):
        raise _BadEntryError(node, "expected a tenant, or a mapping with `tenant` and `role`")
    fields: dict[str, str] = {}
    for name, value in node.value:
        if name.value not in ("tenant", "role") or name.value in fields:
            raise _BadEntryError(name, "a key has only `tenant` and `role`, each once")
        if not isinstance(value, yaml.ScalarNode):
            raise _BadEntryError(value, f"`{name.value}` must be one name")
        fields[name.value] = _name(value)
    return fields


def _name(node: yaml.ScalarNode) -> str:
    is_null = node.style is None and node.value in ("null", "~")
    return "" if is_null else str(node.value).strip()
