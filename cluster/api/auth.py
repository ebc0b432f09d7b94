"""API keys, who each one is, and who may call what."""

import hashlib
import ipaddress
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import yaml
from starlette.datastructures import Headers

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.service import ApiOptions
from affix.utils.text import decode_text, text_before

_KEY = re.compile(r"[!-~]+")
_WORD = re.compile(r"[A-Za-z_$/#]{1,15}")
_TENANT = re.compile(r"\w[\w.@ -]{0,127}")


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    """A user who also sees cluster-wide state, and loads adapters."""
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


_OPEN_PATHS = frozenset({"/", "/health", "/health/live", "/health/startup"})
_OPEN_FOLDER = "/console/"
_METRICS = "/metrics"
_CLUSTER_WIDE = frozenset(
    {"/v1/cluster", _METRICS, "/v1/load_lora_adapter", "/v1/unload_lora_adapter"}
)


class Access:
    """Everything is closed unless it is listed as open."""

    def __init__(self, options: ApiOptions) -> None:
        self._keys = Keyring(options.api_key, options.keys_file)
        self._hosts = {_host_name(host) for host in options.allowed_hosts} | {"localhost"}
        self.origins = [origin.lower().rstrip("/") for origin in options.allowed_origins]

    def admit(self, path: str, headers: Headers) -> Caller | None:
        """The caller, or None on an open path. Raises `ApiError` to refuse."""
        if path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER):
            return None
        if not self._keys:
            self._refuse_other_sites(headers)
            return OPERATOR
        caller = self._identify(headers)
        if caller.role is Role.SCRAPE and path != _METRICS:
            raise ApiError("this key may only read /metrics", 403, code="scrape_key")
        if caller.role is Role.USER and path in _CLUSTER_WIDE:
            raise ApiError(f"{path} needs an admin key", 403, code="admin_key_required")
        return caller

    def _identify(self, headers: Headers) -> Caller:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # A client may send both, one of them with a placeholder.
        keys = [key] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")[:1]
        for each in keys:
            if caller := self._keys.identify(each.strip().encode("latin-1")):
                return caller
        message = "an API key is required: send `Authorization: Bearer KEY`, or `x-api-key`"
        message = "the API key is not valid" if keys else message
        raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _refuse_other_sites(self, headers: Headers) -> None:
        """Without keys, any page in the operator's browser could reach this port."""
        host = headers.get("host", "").lower()
        if not self._is_ours(_host_name(host)):
            raise ApiError(
                f"a server without an API key doesn't answer to the host name {quote(host)}; "
                "start it with --api-key or --allowed-hosts",
                403,
                code="host_not_allowed",
            )
        origin = headers.get("origin")
        if origin is None or "*" in self.origins:
            return
        if origin.lower() not in (f"http://{host}", f"https://{host}", *self.origins):
            raise ApiError(
                f"a server without an API key doesn't take requests from pages on {quote(origin)}; "
                "start it with --allowed-origins",
                403,
                code="origin_not_allowed",
            )

    def _is_ours(self, name: str) -> bool:
        """A page can point its own DNS name at us, and so pass as same-origin. An address can't."""
        if not name or name in self._hosts or "*" in self._hosts or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _host_name(host: str) -> str:
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0].lower().rstrip(".")
