"""Settings in a YAML or JSON file. Errors quote no value, since the file may hold secrets."""

from pathlib import Path
from typing import NamedTuple

import yaml

from affix.policies.formats.text import decode_text


class Entry(NamedTuple):
    value: str | list[str] | None
    place: str


def read_config(path: Path) -> dict[str, Entry]:
    """By name, with underscores for dashes."""
    try:
        # Nodes, not values: a key such as 0123 stays as typed, and repeats are seen.
        root = yaml.compose(decode_text(path.read_bytes()), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(
            f"{path}, line {line}: not valid YAML or JSON; check quotes, and indent with spaces"
        ) from None
    except (UnicodeDecodeError, yaml.YAMLError):
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}: expected lines of the form `NAME: VALUE`")
    entries: dict[str, Entry] = {}
    for key, value in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        name = _text(key, place).lstrip("-").replace("-", "_")
        if name in entries:
            raise ValueError(f"{place}: {name} is given twice")
        entries[name] = Entry(_value(value, place), place)
    return entries


def _value(node: yaml.Node, place: str) -> str | list[str] | None:
    if isinstance(node, yaml.SequenceNode):
        return [_text(item, place) for item in node.value]
    is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
    return None if is_plain and node.value in ("", "~", "null") else _text(node, place)


def _text(node: yaml.Node, place: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError(f"{place}: expected one value or a list of them, with nothing nested")
    return str(node.value).strip()
