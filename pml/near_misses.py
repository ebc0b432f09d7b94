"""Notices text that was probably meant as a tag. Unknown tags are text, so it is no error."""

import difflib
import re
from collections.abc import Collection

from affix.pml.errors import brief

_REST_OF_TAG = re.compile(r"(?:\s[^<>]{0,1000}+|/?)>")
_NAMES_COMPARED = 2_000
_LIKENESS = 0.8


class NearMisses:
    def __init__(self, tags: Collection[str]) -> None:
        self._tags = sorted(tags)
        self._seen: set[str] = set()

    def warning(self, name: str, text: str, name_end: int) -> str | None:
        """For `<name` in the text, at most once for each name."""
        if name in self._seen or len(self._seen) >= _NAMES_COMPARED:
            return None
        if not _REST_OF_TAG.match(text, name_end):
            return None
        self._seen.add(name)
        for tag in difflib.get_close_matches(brief(name).lower(), self._tags, 1, _LIKENESS):
            return f"<{name}> isn't a PML tag, so it is kept as text; did you mean <{tag}>?"
        return None
