"""Questions made from code and from JSON, to measure spans that aren't prose."""

import ast
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from affix.utils.records import read_records, read_text

_FUNCTION_LINES = range(6, 25)
_LONGEST_VALUE = 80


class Lookup(NamedTuple):
    document: str
    question: str
    answer: str


def about_code(path: Path) -> Iterator[Lookup]:
    """The short top-level functions of a Python file, or of a folder's."""
    functions = [
        function
        for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])
        for function in _functions(file)
    ]
    names = Counter(node.name for node, _ in functions)
    for node, source in functions:
        if names[node.name] > 1:
            continue
        if parameters := ", ".join(each.arg for each in node.args.posonlyargs + node.args.args):
            yield Lookup(source, f"What are the parameters of {node.name}?", parameters)
        if isinstance(last := node.body[-1], ast.Return) and last.value:
            returned = ast.unparse(last.value)
            if len(returned) <= _LONGEST_VALUE:
                yield Lookup(source, f"Which expression does {node.name} return last?", returned)


def about_records(path: Path) -> Iterator[Lookup]:
    """A record is known by its first short value, and asked for each of its others."""
    for _, record in read_records(path):
        document = json.dumps(record, indent=2, ensure_ascii=False, default=str)
        short = [
            (field, str(value).strip())
            for field, value in record.items()
            if isinstance(value, str | int | float)
            and 0 < len(str(value).strip()) <= _LONGEST_VALUE
        ]
        for field, value in short[1:]:
            known_by = "{} is {}".format(*short[0])
            yield Lookup(document, f"What is the {field} of the record whose {known_by}?", value)


def _functions(file: Path) -> Iterator[tuple[ast.FunctionDef, str]]:
    lines = read_text(file).split("\n")
    try:
        module = ast.parse("\n".join(lines))
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{file} is not Python: {error}") from error
    for node in module.body:
        if isinstance(node, ast.FunctionDef):
            own = lines[node.lineno - 1 : node.end_lineno]
            if len(own) in _FUNCTION_LINES:
                yield node, "\n".join(own)
