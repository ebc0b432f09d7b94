"""Prompts whose one span is k worked examples: before the query, after it, or after the answer."""

from collections.abc import Sequence
from dataclasses import replace

from affix.bench.quality.datasets import Question
from affix.bench.quality.settings import ALONE
from affix.engine.requests.layout import Layout, Private, Segment, Shared
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Message, Part, SpanEncoding, span_id

_BEFORE_EXAMPLES = "\n\nHere are some solved examples.\n\n"
_BACK_TO_THE_QUERY = "\n\nNow go back to the first question, and answer it."
_CUE = "\nAnswer:"


class FewShotPrompts:
    """Prefix and suffix shots are chat turns, if the model has a template. Others are plain."""

    def __init__(
        self,
        builder: PromptBuilder,
        shots: Sequence[Question],
        encoding: SpanEncoding | None = None,
    ) -> None:
        self._builder = builder
        self._encoding = encoding
        self._plain = Part("\n\n".join(f"{s.text}{_CUE} {s.answers[0]}" for s in shots), span=True)
        self._turns = [
            Message(role, [Part(text, span=True)])
            for shot in shots
            for role, text in (("user", shot.text), ("assistant", shot.answers[0]))
        ]

    def layout(self, question: Question, name: str) -> Layout:
        query, examples = question.text, self._plain
        encoding = "alone" if name.endswith(ALONE) else self._encoding
        name = name.removesuffix(ALONE)
        if name == "infix":
            parts = [Part(query + _BEFORE_EXAMPLES), examples, Part(_BACK_TO_THE_QUERY)]
            return ask(self._builder, parts, encoding)
        if self._builder.chat_template:
            turns = self._turns_before if name == "prefix" else self._turns_after
            return turns(query, encoding)
        if name == "prefix":
            return ask(self._builder, [examples, Part(f"\n\n{query}")], encoding)
        # Without the full stop, a masked LM fills the mask with its separator, not an answer.
        return ask(self._builder, [Part(query)], encoding, [Part(".\n\n"), examples])

    def _turns_before(self, query: str, encoding: SpanEncoding | None) -> Layout:
        layout = self._builder.chat([*self._turns, Message("user", query)])
        return replace(layout, prompt=self._one_span(layout.prompt, encoding))

    def _turns_after(self, query: str, encoding: SpanEncoding | None) -> Layout:
        asked = Message("user", query)
        stand_in = Message("assistant", [Part("answer", span=True)])
        whole = self._builder.chat([asked, stand_in, *self._turns], add_generation_prompt=False)
        *after_answer, closing = whole.prompt[_span_indices(whole.prompt)[0] + 1 :]
        # Some templates open another turn whatever they are told. Stop where the last one ends.
        stops = self._builder.tokenizer.stop_tokens
        ends = [index + 1 for index, token in enumerate(closing.tokens) if token in stops]
        if isinstance(closing, Private) and ends:
            closing = replace(closing, tokens=closing.tokens[: ends[0]])
        suffix = self._one_span([*after_answer, closing, *whole.suffix], encoding)
        return replace(self._builder.chat([asked]), suffix=suffix)

    def _one_span(
        self, segments: Sequence[Segment], encoding: SpanEncoding | None
    ) -> tuple[Segment, ...]:
        """Joins the turns' spans and the markers between them. Positions count from 0."""
        indices = _span_indices(segments)
        start, end = indices[0], indices[-1] + 1
        tokens = tuple(token for segment in segments[start:end] for token in segment.tokens)
        span = self._builder.framings.get(encoding).span(tokens, span_id(self._plain.text))
        placed: list[Segment] = []
        for segment in (*segments[:start], span, *segments[end:]):
            placed.append(replace(segment, position=sum(map(len, placed))))
        return tuple(placed)


def ask(
    builder: PromptBuilder,
    parts: Sequence[Part],
    encoding: SpanEncoding | None,
    suffix: Sequence[Part] = (),
) -> Layout:
    """A user's turn. Without a template, a cue shows where the answer goes."""
    content = parts if builder.chat_template else [*parts, Part(_CUE)]
    return builder.chat([Message("user", content)], suffix=suffix, span_encoding=encoding)


def _span_indices(segments: Sequence[Segment]) -> list[int]:
    return [index for index, segment in enumerate(segments) if isinstance(segment, Shared)]
