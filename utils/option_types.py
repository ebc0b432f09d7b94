"""Readers for the text of an option, for commands that must start without pydantic."""

import argparse
import ipaddress
import math
from collections.abc import Callable
from pathlib import Path


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    return lambda text: int(_within(text, int, "a whole number", low, high))


def number(low: float, high: float = math.inf) -> Callable[[str], float]:
    return lambda text: _within(text, float, "a number", low, high)


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(choices)}, not {text!r}")
        return text.lower()

    return read


def path(text: str) -> Path:
    """Absolute, because replicas have working directories of their own."""
    return Path(text).expanduser().absolute()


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
        raise argparse.ArgumentTypeError(f"expected {kind} {bounds}, not {text!r}")
    return value


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
