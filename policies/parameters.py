"""Names with parameters, like `s3fifo:small=0.2` and `rag:documents=500,skew=0.8`."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable

from affix.policies.interface import PolicyError

Value = int | float | bool | str

# A plug-in's name has a colon of its own, so the parameters start at the one before `key=`.
_FIRST = re.compile(r":(?=[^:]*=)")
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NUMBERS: dict[str, tuple[Callable[[str], float], ...]] = {"int": (int,), "float": (float,)}
_MOST_COMBINATIONS = 10_000


def split(spec: str) -> tuple[str, str]:
    """The name, and the text of its parameters."""
    name, *rest = _FIRST.split(spec, maxsplit=1)
    return name.strip(), "".join(rest)


def arguments(name: str, text: str, function: Callable[..., object], skip: int) -> dict[str, Value]:
    """Reads `key=value,...` for the function's parameters after the first `skip`."""
    parameters = list(inspect.signature(function).parameters.values())
    others = next((each for each in parameters if each.kind is each.VAR_KEYWORD), None)
    named = {
        each.name: each
        for each in parameters[skip:]
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    values = {}
    for key, (value, *more) in _lists(name, text).items():
        parameter = named.get(key, others)
        if parameter is None:
            raise ValueError(f"{name} has no option {key!r}; it has {', '.join(named) or 'none'}")
        if more:
            raise ValueError(f"{name}: {key} takes one value here, not a list")
        try:
            values[key] = _read(value, parameter)
        except ValueError as error:
            raise ValueError(f"{name}: {key} must be {error}, not {value!r:.40}") from None
    return values


def sweep(items: Iterable[str], is_name: Callable[[str], bool]) -> list[str]:
    """Every combination in a list that was cut at its commas.

    `lru,s3fifo:small=0.1,0.2,promote=1` is `lru` and two settings of `s3fifo`.
    """
    specs: list[str] = []
    for item in items:
        continues = specs and split(specs[-1])[1] and not (split(item)[1] or is_name(item))
        if continues:
            specs[-1] += f",{item}"
        else:
            specs.append(item)
    return [combination for spec in specs for combination in _combinations(spec)]


def check_range(key: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise PolicyError(f"{key} must be from {low:,} to {high:,}, not {value}")


def _combinations(spec: str) -> list[str]:
    name, text = split(spec)
    lists = _lists(name, text)
    if math.prod(map(len, lists.values())) > _MOST_COMBINATIONS:
        raise ValueError(f"{name}: the lists make over {_MOST_COMBINATIONS:,} combinations")
    settings = ([f"{key}={value}" for value in values] for key, values in lists.items())
    return [f"{name}:{','.join(each)}" if each else name for each in itertools.product(*settings)]


def _lists(name: str, text: str) -> dict[str, list[str]]:
    lists: dict[str, list[str]] = {}
    key = None
    for item in filter(str.strip, text.split(",")):
        if "=" in item:
            key, item = item.split("=", 1)
            key = key.strip().replace("-", "_")
            if key in lists:
                raise ValueError(f"{name}: {key} is given twice")
        elif key is None:
            raise ValueError(f"{name}: expected key=value, not {item!r:.40}")
        lists.setdefault(key, []).append(item.strip())
    return lists


def _read(text: str, parameter: inspect.Parameter) -> Value:
    """By the annotation, else the default's type. Raises what was expected."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        # A default of 1 doesn't say that 1.5 is wrong.
        annotation = "number" if type(parameter.default) is int else type(parameter.default)
    kind = getattr(annotation, "__name__", str(annotation)).split("|")[0].strip()
    if kind == "str":
        return text
    if kind == "bool":
        if text.lower() not in _SWITCHES:
            raise ValueError("true or false")
        return _SWITCHES[text.lower()]
    for number in _NUMBERS.get(kind, (int, float)):
        try:
            if math.isfinite(value := number(text)):
                return value
        except (ValueError, OverflowError):
            continue
    if kind in ("int", "float", "number"):
        raise ValueError("a whole number" if kind == "int" else "a number")
    return text
