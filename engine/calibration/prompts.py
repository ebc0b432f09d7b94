"""Asks about passages, in the several ways that frameworks write their prompts."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from affix.engine.errors import RequestError
from affix.engine.requests.layout import Layout
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Content, Message, Part

_EXCERPT_WORDS, _ANSWER_TOKENS = 24, 12
_WORD = re.compile(r"\s*\S{1,24}")
_MASKS = (1, 2, 4, 8)

# What frameworks put before and after a document.
_LABELS = (
    ("", "\n"),
    ("", "\n\n"),
    ("Document {number}:\n", "\n\n"),
    ("[{number}] ", "\n"),
    ("source: {name}.txt\n", "\n\n"),
    ('<document id="{number}">\n', "\n</document>\n"),
)
# A system message, and the user's. The documents go at the bar.
_TURNS = (
    ("", "|Question: {}"),
    ("", "|{}"),
    ("You answer from the documents.", "|Question: {}"),
    ("You are a helpful assistant.", "Context:\n|Question: {}"),
    ("", "Here is some context.\n-----\n|-----\nQuery: {}"),
    ("Use these sources to answer the user.\n\n|", "{}"),
)
_QUESTIONS = (
    'Which words are missing from "{}"? Give only those.',
    "Fill the gap, from the text: {}\nBe brief.",
    'It says "{}". What goes in the blank?',
)


class Example(NamedTuple):
    layout: Layout
    answer: tuple[int, ...] = ()
    """What follows the prompt: forced tokens, or a diffusion model's masks."""


class Prompter:
    """Its prompts are all of one form, so those over the first few documents share a prefix."""

    def __init__(
        self,
        builder: PromptBuilder,
        documents: Sequence[str],
        lead_in: str | None,
        draw: random.Random,
    ) -> None:
        self.documents = documents
        self._builder, self._draw, self._turns = builder, draw, draw.choice(_TURNS)
        (before, after), self._parts = draw.choice(_LABELS), list[Part]()
        for number, text in enumerate(documents, 1):
            label = before.format(number=number, name=draw.randrange(1000))
            self._parts += [Part(label), Part(text, span=True, lead_in=lead_in), Part(after)]

    def example(self, count: int) -> Example:
        """Asks for a few words of one of the first `count` documents.

        Reuse goes wrong where a model copies. Its own answers, which mostly repeat the question,
        would show little of that.
        """
        if self._builder.spec.bidirectional:
            return self._masked(count)
        draw, words = self._draw, self._excerpt(count, _EXCERPT_WORDS)
        start = min(draw.randint(3, 6), len(words) // 3)
        end = start + draw.randint(2, 5)
        quoted = "".join([*words[:start], " ___", *words[end : end + 3]]).strip()
        answer = " " * (not self._builder.chat_template) + "".join(words[start:end]).strip()
        layout = self._asking(count, draw.choice(_QUESTIONS).format(quoted))
        return Example(layout, self._builder.tokenizer.encode(answer)[:_ANSWER_TOKENS])

    def _asking(self, count: int, question: str) -> Layout:
        def filled(form: str) -> Content:
            before, *after = (Part(each.format(question)) for each in form.split("|"))
            return [before, *self._parts[: 3 * count], *after] if after else [before]

        system, user = self._turns
        user += "\nAnswer:" * (not self._builder.chat_template)
        try:
            return self._chat(
                [("system", filled(system))] * bool(system) + [("user", filled(user))]
            )
        except RequestError:  # Some templates take no system message.
            return self._chat([("user", filled(f"{system}\n{user}"))])

    def _masked(self, count: int) -> Example:
        """Some words with a gap, and the documents before, among or after them."""
        draw, words = self._draw, self._excerpt(count, 3 * _EXCERPT_WORDS)
        cut, masks = draw.randint(1, len(words)), draw.choice(_MASKS)
        prompt, documents = [*map(Part, words[:cut])], self._parts[: 3 * count]
        suffix = [*map(Part, words[cut + masks :][: draw.choice([1, 8, 24])]), Part("\n\n")]
        place = draw.choice([0, draw.randrange(cut), None])
        if place is None:
            suffix += documents
        else:
            prompt[place:place] = [Part("\n\n" * bool(place)), *documents]
        layout = self._builder.chat([Message("user", prompt)], suffix=suffix)
        return Example(layout, (self._builder.spec.mask_token or 0,) * masks)

    def _excerpt(self, count: int, length: int) -> list[str]:
        words = _WORD.findall(self._draw.choice(self.documents[:count]))
        first = self._draw.randrange(max(1, len(words) - length // 2))
        return words[first : first + length]

    def _chat(self, turns: Sequence[tuple[str, Content]]) -> Layout:
        messages = [Message(*turn) for turn in turns]
        return self._builder.chat(messages, template_kwargs={"enable_thinking": False})
