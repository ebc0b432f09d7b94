"""Finds the text of control tokens in a string."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby


class ControlText:
    def __init__(self, texts: Iterable[str]) -> None:
        ordered = sorted(set(texts) - {""})
        self.pattern = re.compile(f"({_trie_pattern(ordered)})" if ordered else "((?!))")
        self._beginnings = {text[:end] for text in ordered for end in range(1, len(text))}
        self._lengths = sorted({len(text) for text in self._beginnings}, reverse=True)

    def hide(self, text: str, stand_in: Callable[[str], str]) -> str:
        """Replaces control text, and an ending that whatever follows could complete into some."""
        text = self.pattern.sub(lambda match: stand_in(match[0]), text)
        end = len(text.rstrip())
        for length in self._lengths:
            if length <= end and (ending := text[end - length : end]) in self._beginnings:
                return text[: end - length] + stand_in(ending) + text[end:]
        return text


def _trie_pattern(ordered: list[str]) -> str:
    """Matches the longest of the texts. A flat alternation would try hundreds at every `<`."""
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = [
        re.escape(first) + _trie_pattern([text[1:] for text in texts])
        for first, texts in groupby(filter(None, ordered), key=lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"
