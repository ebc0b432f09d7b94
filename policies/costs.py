"""What computing and moving KV costs: the basis of routing, and of modelled latencies."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from affix.utils.records import naming, read_records

_FORMAT = "affix-costs"
_VERSION = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """The defaults are round numbers for an 8B model on a data-centre GPU, not measurements."""

    source: str = "assumed: an 8B model on a data-centre GPU"
    """The model and hardware that the figures describe."""
    kv_bytes_per_token: int = 131_072
    request_seconds: float = 0.01
    """The part of the time to first token that doesn't grow with the tokens computed."""
    prefill_seconds_per_token: float = 1e-4
    decode_seconds_per_token: float = 0.02
    host_bytes_per_second: float = 10e9
    disk_bytes_per_second: float = 2e9
    network_bytes_per_second: float = 1.25e9

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise ValueError(f"source must be text, not {self.source!r}")
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            may_be_zero = field.name == "request_seconds"
            if not (is_number and (0 < value < math.inf or (may_be_zero and value == 0))):
                raise ValueError(f"{field.name} must be a positive number, not {value!r}")

    def seconds_per_token(self) -> dict[str, float]:
        """The time to get a token's KV from each place: loaded or computed, whichever is less."""
        compute = self.prefill_seconds_per_token
        return {
            "device": 0.0,
            "host": min(compute, self.kv_bytes_per_token / self.host_bytes_per_second),
            "disk": min(compute, self.kv_bytes_per_token / self.disk_bytes_per_second),
            "remote": min(compute, self.kv_bytes_per_token / self.network_bytes_per_second),
            "computed": compute,
        }

    def save(self, path: Path) -> None:
        profile = {"format": _FORMAT, "version": _VERSION, **asdict(self)}
        path.write_text(json.dumps(profile, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Costs":
        profiles = [profile for _, profile in read_records(path)]
        with naming(path):
            if len(profiles) != 1 or profiles[0].pop("format", None) != _FORMAT:
                raise ValueError("not a cost profile; `affix bench costs` writes one")
            [profile] = profiles
            if (version := profile.pop("version", None)) != _VERSION:
                raise ValueError(f"its version is {version!r}, and this release reads {_VERSION}")
            if unknown := profile.keys() - {field.name for field in fields(cls)}:
                raise ValueError(f"unknown field {min(unknown)!r}")
            return cls(**{"source": path.name, **profile})
