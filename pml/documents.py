"""A list of documents as one argument: a JSON array of strings."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated

from affix.pml.errors import Location, PMLError

MAX_DOCUMENTS = 1024
DOCUMENTS_NOTE = "documents"

Documents = Annotated[Sequence[str], DOCUMENTS_NOTE]
"""Annotates a prompt function's argument: retrieved texts, each a span, kept in their order."""


def write_documents(name: str, given: object) -> str:
    """Empty for no documents, like any other argument that is left out."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"the argument {name!r} must be a list of strings")
    return json.dumps(texts, ensure_ascii=False) if texts else ""


def read_documents(name: str, argument: str, place: Location | None) -> list[str]:
    texts = None
    with suppress(ValueError, RecursionError):
        texts = json.loads(argument or "[]", strict=False)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise PMLError(f"the argument {name!r} must be a JSON array of strings", place)
    if len(texts) > MAX_DOCUMENTS:
        counts = f"{len(texts):,} documents, and the limit is {MAX_DOCUMENTS:,}"
        raise PMLError(f"the argument {name!r} has {counts}", place)
    return texts
