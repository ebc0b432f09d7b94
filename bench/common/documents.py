"""The first-token workload: documents of real text in a new order each time, and a new question."""

import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from affix.engine.text.parts import Part
from affix.engine.text.tokenizer import Tokenizer
from affix.utils.records import read_text

# Few texts have more characters to a token, so a large file needn't be tokenized whole.
_CHARACTERS_PER_TOKEN = 12
_QUESTION_POOL_TOKENS = 4096
_NEW_OPENING = 12


def real_tokens(tokenizer: Tokenizer, path: Path | None, wanted: int) -> tuple[int, ...]:
    """A file's first tokens, or those of the language reference that comes with Python."""
    if path:
        text = read_text(path)
    else:
        from pydoc_data.topics import topics

        paragraphs = (
            " ".join(part.split()) for page in topics.values() for part in page.split("\n\n")
        )
        text = "\n".join(dict.fromkeys(paragraphs))
    tokens = tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * wanted])
    if len(tokens) < wanted:
        source = path or "the built-in text (give --text)"
        raise ValueError(f"{source} has {len(tokens)} tokens, and this run needs {wanted}")
    return tokens[:wanted]


class Documents:
    def __init__(
        self,
        tokenizer: Tokenizer,
        path: Path | None,
        spans: int,
        span_tokens: int,
        question_tokens: int,
    ) -> None:
        self.cached_tokens = spans * span_tokens
        self.question_tokens = question_tokens
        self._tokenizer = tokenizer
        self._random = random.Random(0)
        self._asked: set[str] = set()
        # Twice the length for each, since a passage must start and end between characters.
        pool = max(_QUESTION_POOL_TOKENS, 8 * question_tokens)
        tokens = real_tokens(tokenizer, path, 2 * self.cached_tokens + pool)
        self._questions = tokens[-pool:]
        stretches = (tokens[2 * span_tokens * index :][: 2 * span_tokens] for index in range(spans))
        self.texts = [next(self._passages(stretch, span_tokens)) for stretch in stretches]
        if len(set(self.texts)) < spans:
            raise ValueError(f"{path} repeats itself, and this run needs {spans} different spans")
        self._order = list(self.texts)

    def prompt(self, reorder: bool = True) -> list[Part]:
        before = self._order
        while reorder and len(before) > 1 and self._order == before:
            self._order = self._random.sample(before, len(before))
        return [*(Part(text, span=True) for text in self._order), Part(self._question())]

    def _question(self) -> str:
        start = self._random.randrange(len(self._questions) // 2)
        passages = self._passages(self._questions[start:], self.question_tokens)
        # One that began like an earlier one could be found in a prefix cache.
        question = next(text for text in passages if text[:_NEW_OPENING] not in self._asked)
        self._asked.add(question[:_NEW_OPENING])
        return question

    def _passages(self, tokens: tuple[int, ...], length: int) -> Iterator[str]:
        """Stretches of text that are `length` tokens long on their own too."""
        for start in count():
            window = tokens[start : start + length]
            if len(window) < length:
                raise ValueError(f"the text has too few different passages of {length} tokens")
            text = self._tokenizer.decode(window)
            if self._tokenizer.encode(text) == window:
                yield text
