"""What an operator decides about the HTTP API."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class ApiOptions:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    """An admin key of the default tenant."""
    keys_file: Path | None = None
    allowed_hosts: tuple[str, ...] = ()
    """Names that a server without keys answers to, besides localhost and addresses. `*`: any."""
    allowed_origins: tuple[str, ...] = ()
    """Web origins that may call the API from a browser. `*`: any."""
    anchor_ratio: float | None = None
    """For requests that give none."""
    discover: bool = False
    discovery_ttl: float = 600.0
    """Seconds that a discovered span outlives its last use."""
    max_body_bytes: int = 16 * 2**20
