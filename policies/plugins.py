"""Finds a policy class by its built-in name, entry point or import path."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

from affix.policies.interface import PolicyError

Policy = TypeVar("Policy")


def find_class(name: str, kind: str, built_in: Mapping[str, type], base: type) -> Any:
    """`kind` is "eviction" or "routing", and entry points are in the group `affix.<kind>`."""
    spellings = {_plain(known): cls for known, cls in built_in.items()}
    if _plain(name) in spellings:
        return spellings[_plain(name)]
    installed = {point.name: point.value for point in entry_points(group=f"affix.{kind}")}
    path = installed.get(name, name)
    if ":" not in path:
        raise PolicyError(
            f"unknown {kind} policy {name!r}: choose from {', '.join([*built_in, *installed])}, "
            "or name a class of your own as module:Class"
        )
    try:
        found = _import(path)
    except Exception as error:
        raise PolicyError(
            f"can't load {kind} policy {name!r}: {type(error).__name__}: {error}"
        ) from error
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise PolicyError(f"{kind} policy {name!r} must be a subclass of {base.__name__}")
    if undefined := sorted(getattr(found, "__abstractmethods__", ())):
        missing = ", ".join(f"{method}()" for method in undefined)
        raise PolicyError(f"{kind} policy {name!r} must define {missing}")
    return found


def construct(name: str, cls: Callable[..., Policy], *arguments: object) -> Policy:
    try:
        return cls(*arguments)
    except Exception as error:
        raise PolicyError(
            f"policy {name!r} failed in __init__(): {type(error).__name__}: {error}"
        ) from error


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")


def _import(path: str) -> Any:
    module, _, attribute = path.partition(":")
    # An installed command, unlike `python -m`, doesn't look in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    found = importlib.import_module(module.strip())
    for part in attribute.strip().split("."):
        found = getattr(found, part)
    return found
