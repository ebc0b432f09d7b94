"""Puts passages into prompts, in the several ways that frameworks write them."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

from affix.engine.errors import RequestError
from affix.engine.requests.layout import Layout
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Content, Message, Part

_EXCERPT_WORDS = 24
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
_STYLES = ("", "\nBe brief.", " Give only the answer.", "\nReply with a short phrase.")
_OPENERS = ("What", "What", "Which", "Who", "When", "Where", "How", "How many", "Why")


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

    def question(self, count: int) -> tuple[str, Layout]:
        """The first words of one about the first `count` documents, and a prompt for the rest."""
        opener, words = self._draw.choice(_OPENERS), self._excerpt(count, _EXCERPT_WORDS)
        task = f"Write a short question about this:\n{''.join(words).strip()}\n"
        opening = self._builder.tokenizer.encode(f"Question: {opener}")
        return opener, Layout.of_tokens([*self._chat([("user", task)]).tokens, *opening])

    def asking(self, count: int, question: str) -> Layout:
        def filled(form: str) -> Content:
            before, *after = (Part(each.format(question)) for each in form.split("|"))
            return [before, *self._parts[: 3 * count], *after] if after else [before]

        question += self._draw.choice(_STYLES)
        system, user = self._turns
        user += "\nAnswer:" * (not self._builder.chat_template)
        try:
            return self._chat(
                [("system", filled(system))] * bool(system) + [("user", filled(user))]
            )
        except RequestError:  # Some templates take no system message.
            return self._chat([("user", filled(f"{system}\n{user}"))])

    def masked(self, count: int) -> Example:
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
