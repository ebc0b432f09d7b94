"""Readers for the text of a setting. Each raises ValueError with what it expected."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def switch(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"expected true or false, not {text!r}")
    return text.lower() in _TRUE


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    return lambda text: int(_within(text, int, "a whole number", low, high))


def number(low: float, high: float = math.inf) -> Callable[[str], float]:
    return lambda text: _within(text, float, "a number", low, high)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}")
        return text.lower()

    return read


def identifier(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", text):
        raise ValueError(f"expected letters, digits, '.', '_' and '-', not {text!r}")
    return text


def path(text: str) -> Path:
    """Absolute, because replicas have working directories of their own."""
    return Path(text).expanduser().absolute()


def model_source(text: str) -> str:
    return str(path(text)) if text.startswith("~/") or Path(text).exists() else text


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def argument_type(read: Callable[[str], object]) -> Callable[[str], object]:
    """Makes argparse show the reader's message rather than its own."""

    def convert(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _within(text: str, read: Callable[[str], float], kind: str, low: float, high: float) -> float:
    try:
        value = read(text)
    except ValueError:
        value = math.nan
    if not (low <= value <= high and value < math.inf):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"expected {kind} {bounds}, not {text!r}")
    return value


def web_address(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL such as http://localhost:4318")
    return text
