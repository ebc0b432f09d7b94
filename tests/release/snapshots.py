"""The JSON files under `fixtures/releases/`, where each release has a folder."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "fixtures" / "releases"
_LINE = 200


def releases():
    return sorted(path for path in FOLDER.glob("*") if path.is_dir())


def read(path):
    return json.loads(path.read_bytes())


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_dump(value) + "\n", encoding="utf-8")


def plain(value):
    """A value as JSON data. Records keep their fields' names and lose their class's."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: plain(getattr(value, name)) for name in names if not name.startswith("_")}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value))
    if isinstance(value, Path):
        return value.as_posix()
    return value.hex() if isinstance(value, bytes) else "an object"


def losses(stored, opened, where=""):
    """How data differs from what a release made of it. Objects may gain fields."""
    if isinstance(stored, dict) and isinstance(opened, dict):
        pairs = [(key, item, opened.get(key, "nothing")) for key, item in stored.items()]
    elif isinstance(stored, list) and isinstance(opened, list) and len(stored) == len(opened):
        pairs = zip(range(len(stored)), stored, opened, strict=True)
    elif stored == opened or _equal_but_for_rounding(stored, opened):
        return []
    else:
        return [f"{where or 'it'} was {stored!r}, and is {opened!r}"]
    return [loss for key, old, new in pairs for loss in losses(old, new, f"{where}.{key}")]


def _equal_but_for_rounding(old, new):
    both_floats = isinstance(old, float) and isinstance(new, float)
    return both_floats and math.isclose(old, new, rel_tol=1e-12)


def _dump(value, indent=""):
    """What fits on a line stays on one, so that a snapshot reads as a list."""
    line, inner = json.dumps(value, ensure_ascii=False), indent + " "
    if len(line) > _LINE and isinstance(value, dict):
        items = (f"{inner}{json.dumps(key)}: {_dump(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if len(line) > _LINE and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _dump(item, inner) for item in value) + f"\n{indent}]"
    return line
