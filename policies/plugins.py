"""Finds a policy class by its built-in name, entry point or import path, and builds it."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, TypeVar

from affix.policies import parameters
from affix.policies.interface import PolicyError

Policy = TypeVar("Policy")


def find_class(spec: str, kind: str, built_in: Mapping[str, type], base: type) -> Any:
    """`kind` is "eviction" or "routing", and entry points are in the group `affix.<kind>`."""
    name, _ = parameters.split(spec)
    spellings = {_plain(known): cls for known, cls in built_in.items()}
    if _plain(name) in spellings:
        return spellings[_plain(name)]
    installed = _installed(kind)
    path = installed.get(name, name)
    if ":" not in path:
        raise PolicyError(
            f"unknown {kind} policy {name!r}: choose from {', '.join([*built_in, *installed])}, "
            "or name a class of your own as module:Class"
        )
    # An installed command, unlike `python -m`, doesn't look in the working directory.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module, _, attribute = path.partition(":")
    if _plain(module) in spellings and not find_spec(module):
        raise PolicyError(f"{kind} policy {name!r}: write a parameter as {module}:key=value")
    try:
        found = attrgetter(attribute.strip())(importlib.import_module(module.strip()))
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


def construct(spec: str, cls: Callable[..., Policy], *given: object) -> Policy:
    """Calls the class with `given`, and with the parameters in `spec` as keywords."""
    name, text = parameters.split(spec)
    try:
        keywords = parameters.arguments(name, text, cls, skip=len(given))
    except ValueError as error:
        raise PolicyError(str(error)) from None
    try:
        return cls(*given, **keywords)
    except PolicyError as error:
        raise PolicyError(f"{name}: {error}") from None
    except Exception as error:
        raise PolicyError(
            f"policy {spec!r} failed in __init__(): {type(error).__name__}: {error}"
        ) from error


def name_test(kind: str, built_in: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether some text names a policy, where it might be a parameter's value."""
    spellings, installed = set(map(_plain, built_in)), _installed(kind)
    return lambda text: ":" in text or _plain(text) in spellings or text in installed


def _installed(kind: str) -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=f"affix.{kind}")}


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "")
