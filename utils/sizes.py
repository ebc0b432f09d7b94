"""Byte counts as people write them."""

import re
from fractions import Fraction

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE | re.ASCII)
_PREFIXES = "KMGTP"


def parse_size(size: str | int) -> int:
    """Reads `512MiB`, `1.5 GB`, `2Gi` or plain bytes. An `i` means powers of 1,024."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None or (not match[2] and Fraction(match[1]).denominator != 1):
        raise ValueError(f"{size!r} is not a size: write it like 512MiB, 2GB or 0")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    """Writes bytes as `512 MiB` or `1.5 GiB`, which `parse_size` reads."""
    unit = "B"
    for prefix in _PREFIXES:
        if round(abs(size), 1) < 1024:
            break
        size, unit = size / 1024, f"{prefix}iB"
    return f"{round(size, 1):g} {unit}"
