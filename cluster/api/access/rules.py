"""Who may call what. Everything is closed unless it is listed here as open."""

import ipaddress

from starlette.datastructures import Headers

from affix.cluster.api.access.keys import OPERATOR, Caller, Keyring, Role
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.service import ApiOptions

_OPEN_PATHS = frozenset({"/", "/health", "/health/live"})
_OPEN_FOLDER = "/console/"
_METRICS = "/metrics"
_CLUSTER_WIDE = frozenset({"/v1/cluster", _METRICS})


class Access:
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
