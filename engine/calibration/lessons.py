"""Makes prompts of the user's texts, and records what full attention predicts for them."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from affix.engine.calibration.student import Example
from affix.engine.engine import Engine
from affix.engine.errors import RequestError
from affix.engine.requests.layout import Layout, Private, Segment, Shared
from affix.engine.requests.request import Denoising, Request, Sampling
from affix.engine.text.parts import Content, Message, Part

_TOP_TOKENS = 64
_EXAMPLES = 6
_ANSWER_TOKENS = 12
_QUESTION_TOKENS = 24
_MOST_SCORED = 96
_EXCERPT_WORDS = 24
_WORD = re.compile(r"\s*\S{1,24}")
_MASKS = (1, 1, 2, 4, 8)
_MASKED_SHARE = 0.15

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
_STYLES = ("", "", "\nBe brief.", " Give only the answer.", "\nReply with a short phrase.")
_OPENERS = ("What", "What", "Which", "Who", "When", "Where", "How", "How many", "Why")


class Lesson(NamedTuple):
    """Examples with as many spans each, which make one step."""

    examples: list[Example]
    positions: list[range]
    """Of the rows whose predictions count, in each example."""
    tokens: Tensor
    """[rows, top]: the likeliest under full attention."""
    logprobs: Tensor
    answering: Tensor
    """[rows]: whether it predicts a token of the answer."""
    shuffled: Tensor | None = None
    """`compare` for full attention over the spans in another order."""

    @property
    def spans(self) -> int:
        return len(self.examples[0].layout.shared)

    def compare(self, logits: Tensor) -> Tensor:
        """[rows, 2]: KL, with the unlikely tokens taken as one, and whether the top is the same."""
        own = logits.log_softmax(-1).cpu()
        expected, actual = _with_rest(self.logprobs), _with_rest(own.gather(1, self.tokens))
        kl = (expected.exp() * (expected - actual)).sum(1)
        return torch.stack([kl, own.argmax(1) == self.tokens[:, 0]], 1)


def _with_rest(logprobs: Tensor) -> Tensor:
    rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([logprobs, rest.log()], 1)


class Teacher:
    def __init__(self, engine: Engine, draw: random.Random) -> None:
        self._engine, self._draw = engine, draw
        self._prompts, self._spec = engine.prompts, engine.spec

    def examples(
        self,
        documents: Sequence[str],
        sizes: Sequence[int],
        others: Sequence[str],
        *,
        held_out: bool = False,
    ) -> list[list[Example]]:
        """For each size, some over that many of the first documents, which share a prefix."""
        draw, parts = self._draw, list[Part]()
        before, after = draw.choice(_LABELS)
        for number, text in enumerate(documents, 1):
            label = before.format(number=number, name=draw.randrange(1000))
            parts += [Part(label), Part(text, span=True), Part(after)]
        each = [size for size in sizes for _ in range(_EXAMPLES)]
        sources, contexts = (
            [draw.choice(documents[:n]) for n in each],
            [parts[: 3 * n] for n in each],
        )
        if self._spec.bidirectional:
            texts = [draw.choice([source, draw.choice(others)]) for source in sources]
            made = [*map(self._masked, texts, contexts)]
        else:
            made = self._asked([*map(self._excerpt, sources)], contexts, held_out)
        return [made[first : first + _EXAMPLES] for first in range(0, len(made), _EXAMPLES)]

    def answered(self, layouts: Sequence[Layout]) -> list[Example]:
        """With the start of the model's own answers."""
        sampling = Sampling(max_tokens=_ANSWER_TOKENS)
        plain = [Request(Layout.of_tokens(layout.tokens), sampling) for layout in layouts]
        outputs = self._engine.generate_all(plain)
        return [*map(Example, layouts, (tuple(output.tokens) for output in outputs))]

    def lesson(self, examples: list[Example], *, shuffle: bool = False) -> Lesson:
        logits = [*map(self._logits, examples)]
        top = torch.cat(logits).log_softmax(-1).topk(_TOP_TOKENS)
        shift = self._spec.shifted_logits or not self._spec.diffusion
        positions, answering = [], list[bool]()
        for (layout, answer, _), own in zip(examples, logits, strict=True):
            end = layout.prompt_end + len(answer) - shift
            positions.append(range(end - len(own), end))
            answering += [False] * (len(own) - len(answer)) + [True] * len(answer)
        found = top.indices.cpu(), top.values.cpu(), torch.tensor(answering)
        lesson = Lesson(examples, positions, *found)
        if not shuffle or lesson.spans < 2:
            return lesson
        others = [each._replace(layout=_shuffled(each.layout)) for each in examples]
        return lesson._replace(shuffled=lesson.compare(torch.cat([*map(self._logits, others)])))

    def _logits(self, example: Example) -> Tensor:
        """For the answer, and the last private tokens before it."""
        layout, answer, _ = example
        tokens, end = layout.tokens, layout.prompt_end
        ends = [s.position + len(s) for s in layout.prompt if isinstance(s, Shared)]
        start = max(max(ends, default=0) + 1, end - _MOST_SCORED)
        given, plain = (*tokens[start:end], *answer), Layout.of_tokens(tokens[:start])
        if not self._spec.bidirectional:
            return self._engine.logits(Request(plain), given)
        plain = replace(plain, suffix=Layout.of_tokens(tokens[end:]).prompt)
        sampling, block = Sampling(max_tokens=len(given)), Denoising(block_length=len(given))
        return self._engine.logits(Request(plain, sampling, denoising=block), given)

    def _excerpt(self, text: str, length: int = _EXCERPT_WORDS) -> list[str]:
        words = _WORD.findall(text)
        first = self._draw.randrange(max(1, len(words) - length // 2))
        return words[first : first + length]

    def _masked(self, text: str, documents: Sequence[Part]) -> Example:
        """Some words with a gap, and the documents before, among or after them."""
        draw, words = self._draw, self._excerpt(text, 3 * _EXCERPT_WORDS)
        cut, masks = draw.randint(1, len(words)), draw.choice(_MASKS)
        prompt = [*map(Part, words[:cut])]
        suffix = [*map(Part, words[cut + masks :][: draw.choice([1, 8, 24])]), Part("\n\n")]
        place = draw.choice([0, draw.randrange(cut), None])
        if place is None:
            suffix += documents
        else:
            prompt[place:place] = [Part("\n\n" * bool(place)), *documents]
        layout = self._prompts.chat([Message("user", prompt)], suffix=suffix)
        # More masks among those words, since each gives a prediction to learn from.
        *earlier, last = layout.prompt
        mask = self._spec.mask_token or 0
        hidden = [mask if draw.random() < _MASKED_SHARE else token for token in last.tokens[1:-1]]
        tokens = (last.tokens[0], *hidden, last.tokens[-1])[: len(last)]
        layout = replace(layout, prompt=(*earlier, Private(tokens, last.position)))
        request = Request(
            layout, Sampling(max_tokens=masks), denoising=Denoising(steps_per_block=1)
        )
        report = self._engine.generate(request).report
        assert report
        return Example(layout, (mask,) * masks, report.anchors)

    def _asked(
        self, excerpts: Sequence[list[str]], contexts: Sequence[Sequence[Part]], held_out: bool
    ) -> list[Example]:
        """A question on each excerpt. Of those to learn from, half get a phrase of it as answer."""
        draw, turns = self._draw, self._draw.choice(_TURNS)
        layouts = [
            self._prompt(turns, documents, question + draw.choice(_STYLES))
            for question, documents in zip(self._questions(excerpts), contexts, strict=True)
        ]
        if held_out:
            return self.answered(layouts)
        examples = self.answered(layouts[::2])
        for index in range(1, len(layouts), 2):
            phrase = "".join(self._excerpt("".join(excerpts[index]), draw.randint(2, 5))).strip()
            answer = self._prompts.tokenizer.encode(phrase)[:_ANSWER_TOKENS]
            examples.insert(index, Example(layouts[index], answer))
        return examples

    def _questions(self, excerpts: Sequence[list[str]]) -> list[str]:
        requests, openers = [], self._draw.choices(_OPENERS, k=len(excerpts))
        for words, opener in zip(excerpts, openers, strict=True):
            task = f"Write a short question about this:\n{''.join(words).strip()}\n"
            opening = self._prompts.tokenizer.encode(f"Question: {opener}")
            layout = Layout.of_tokens([*self._chat([("user", task)]).tokens, *opening])
            sampling = Sampling(max_tokens=_QUESTION_TOKENS, temperature=0.7, stop=("?", "\n"))
            requests.append(Request(layout, replace(sampling, seed=self._draw.getrandbits(63))))
        outputs = self._engine.generate_all(requests)
        return [f"{opener}{own.text}?" for opener, own in zip(openers, outputs, strict=True)]

    def _prompt(self, turns: tuple[str, str], documents: Sequence[Part], question: str) -> Layout:
        def filled(form: str) -> Content:
            before, *after = (Part(each.format(question)) for each in form.split("|"))
            return [before, *documents, *after] if after else [before]

        system, user = turns[0], turns[1] + "\nAnswer:" * (not self._prompts.chat_template)
        try:
            return self._chat(
                [("system", filled(system))] * bool(system) + [("user", filled(user))]
            )
        except RequestError:  # Some templates take no system message.
            return self._chat([("user", filled(f"{system}\n{user}"))])

    def _chat(self, turns: Sequence[tuple[str, Content]]) -> Layout:
        messages = [Message(*turn) for turn in turns]
        return self._prompts.chat(messages, template_kwargs={"enable_thinking": False})


def _shuffled(layout: Layout) -> Layout:
    """Alike for all layouts with as many spans, and never as it was."""
    spans = layout.shared
    order = random.Random(0).sample(spans, len(spans))
    others = iter(spans[::-1] if order == spans else order)

    def packed(segments: Sequence[Segment]) -> tuple[Segment, ...]:
        placed: list[Segment] = []
        for segment in segments:
            own = next(others) if isinstance(segment, Shared) else segment
            placed.append(replace(own, position=sum(map(len, placed))))
        return tuple(placed)

    return replace(layout, prompt=packed(layout.prompt), suffix=packed(layout.suffix))
