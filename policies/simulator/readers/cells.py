"""Reads one value of a trace's row, typed as in JSON or spelled as in a spreadsheet."""

import math
import re
from datetime import UTC, datetime
from decimal import Decimal

from affix.policies.interface import Key
from affix.utils.records import Record

BARE_KEY = "the key"
"""The key's column in a format without columns. No heading comes to this name."""

_GROUPED = re.compile(r"\d{1,3}(?:[,'\u2019\s]\d{3})+(?:\.\d+)?")
_GROUPED_BY_POINTS = re.compile(r"\d{1,3}(?:(?:\.\d{3}){2,}(?:,\d+)?|\.\d{3},\d+)")
_DECIMAL_COMMA = re.compile(r"\d+(?:\s\d{3})*,\d+")
_POINT_OR_GROUP = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,99})(?:\.0+)?")
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+|\.\.\.")
_MISSING = (None, "")


def number(row: Record, name: str) -> float | None:
    """A finite number that isn't negative, or None if there is none."""
    value = original = row.get(name)
    if value in _MISSING:
        return None
    if isinstance(value, str):
        if _GROUPED.fullmatch(value):
            value = re.sub(r"[^\d.]", "", value)
        elif _GROUPED_BY_POINTS.fullmatch(value):
            value = value.replace(".", "").replace(",", ".")
        elif _DECIMAL_COMMA.fullmatch(value):
            value = "".join(value.split()).replace(",", ".")
    if isinstance(value, str | int | float | Decimal) and not isinstance(value, bool):
        try:
            if 0 <= float(value) < math.inf:
                return float(value)
        except (ValueError, OverflowError):
            pass
    raise ValueError(f"{name} must be a number of at least 0, not {original!r:.40}")


def count(row: Record, name: str, default: int | None = None, least: int = 0) -> int:
    original = row.get(name)
    if type(original) is int and least <= original < 1 << 62:
        return original
    value = number(row, name)
    if value is None:
        if default is None:
            raise ValueError(f"{name} is missing")
        return default
    if isinstance(original, str) and _POINT_OR_GROUP.fullmatch(original):
        raise ValueError(f"{name} {original!r} is ambiguous: write it without the point")
    if value < least or not value.is_integer():
        raise ValueError(f"{name} must be a whole number of at least {least}, not {original!r:.40}")
    return int(value)


def optional_count(row: Record, name: str, least: int = 0) -> int | None:
    return None if row.get(name) in _MISSING else count(row, name, least=least)


def time(row: Record, name: str) -> float | datetime | None:
    """A number in any unit, or an ISO 8601 time."""
    value = row.get(name)
    if isinstance(value, str) and ":" in value:
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError(
                f"{name} {value!r:.40} is neither a number nor like 2026-01-31T12:00:00"
            ) from None
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC)
    return number(row, name)


def identifier(value: object, name: str) -> Key:
    """7, 7.0 and "7" are one id; "007" is another."""
    if isinstance(value, str) and (text := value.strip()):
        if _ROUNDED.fullmatch(text):
            raise ValueError(f"{name} has {text!r}: the program that saved this shortened the ids")
        return int(whole[1]) if (whole := _WHOLE.fullmatch(text)) else text
    if type(value) in (int, bytes):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ValueError(f"{name} must hold whole numbers or strings, not {value!r:.40}")


def optional_identifier(row: Record, name: str) -> Key | None:
    return None if row.get(name) in _MISSING else identifier(row[name], name)


def identifiers(row: Record, name: str) -> list[Key]:
    """A list, or its text: `[1, 2]`, `1 2` or `1|2`."""
    values = row.get(name)
    if values in _MISSING:
        raise ValueError(f"{name} is missing")
    if isinstance(values, str):
        if values.count("[") != values.count("]"):
            raise ValueError(f"{name} is cut short: {values!r:.40}")
        values = re.findall(r"[^\s,;|\[\](){}'\"]+", values)
    if not isinstance(values, list):
        raise ValueError(f"{name} must be a list, not {values!r:.40}")
    return [value if type(value) is int else identifier(value, name) for value in values]
