"""Prompts whose spans are a question's documents, or whose one span is k worked examples."""

from collections.abc import Sequence
from dataclasses import replace
from xml.sax.saxutils import escape

from affix.bench.quality.datasets import Question
from affix.bench.quality.settings import ALONE
from affix.engine.requests.layout import Layout, Private, Segment, Shared
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Message, Part, SpanEncoding, span_id
from affix.pml import parse_prompt, parse_schema

# Positions kept free for the template, and for the markers that a schema makes room for.
_TEMPLATE_ROOM = 128
# It names nothing in the documents, so the anchors that it chooses owe nothing to the question.
_FIRST_TURN = ("I have some questions about these documents. Are you ready?", "Yes, go ahead.")
_ENCODINGS: dict[str, SpanEncoding] = {"alone": "alone", "head": "head", "corpus": "primed"}
_AROUND = {"labelled": ("Passage {}: ", "\n"), "tagged": ("<doc index={}>", "</doc>\n")}
_BEFORE_EXAMPLES = "\n\nHere are some solved examples.\n\n"
_BACK_TO_THE_QUERY = "\n\nNow go back to the first question, and answer it."
_CUE = "\nAnswer:"


class DocumentPrompts:
    """Most layouts of a question have the same text.

    `packed` gives the documents as parts. `alone` and `head` name another encoding for them, and
    `corpus` gives `samples` as their lead-in. `schema` leaves gaps where a schema's other modules
    would be. `scaffold` encodes them together. `follow-up` asks in a second turn, and `labelled`
    and `tagged` put private text around each document.
    """

    def __init__(
        self,
        builder: PromptBuilder,
        max_positions: int,
        *,
        system: str | None = None,
        gap: int = 400,
        encoding: SpanEncoding | None = None,
        samples: Sequence[str] = (),
    ) -> None:
        self._builder = builder
        self._max_positions = max_positions
        self._system = system
        self._gap = gap
        self._encoding = encoding
        self._lead_in = "\n".join(samples)
        self.shortened: set[str] = set()
        """The questions whose documents lost their middle to fit the model's context."""

    def layout(self, question: Question, name: str) -> Layout:
        text = question.text if self._builder.chat_template else f"{question.text}\nAnswer:"
        encode = self._builder.tokenizer.encode
        taken = len(encode(text)) + len(encode(self._system or "")) + question.max_tokens
        room = self._max_positions - _TEMPLATE_ROOM - taken
        if room < 2:
            raise ValueError(f"question {question.id} leaves no room in the model's context")
        documents = question.documents
        spare = room - sum(len(encode(document)) + 1 for document in documents)
        if spare < 0:
            self.shortened.add(question.id)
            documents = (*self._clip(documents, room // 2), *self._clip(documents, -(room // 2)))
        if name in ("schema", "scaffold"):
            gap = min(self._gap, spare // len(documents)) if name == "schema" else 0
            return self._from_schema(documents, text, gap, scaffold=name == "scaffold")
        before, after = _AROUND.get(name, ("", "\n"))
        parts = [
            part
            for number, document in enumerate(documents, 1)
            for part in (Part(before.format(number)), Part(document, True), Part(after))
        ]
        system = [Message("system", self._system)] if self._system else []
        turns = [Message("user", [*parts, Part(text)])]
        if name == "follow-up":
            opening, reply = _FIRST_TURN
            first = Message("user", [*parts, Part(opening)])
            turns = [first, Message("assistant", reply), Message("user", text)]
        return self._builder.chat(
            [*system, *turns],
            span_encoding=_ENCODINGS.get(name, self._encoding),
            lead_in=self._lead_in if name == "corpus" else None,
        )

    def _from_schema(self, documents: Sequence[str], text: str, gap: int, scaffold: bool) -> Layout:
        modules = ""
        for index, document in enumerate(documents):
            if index and gap > 0:
                modules += f'<module name="unused{index}"><param name="p" len="{gap}"/></module>'
            modules += f'<module name="d{index}">{escape(document)}</module>'
        if scaffold:
            modules = f'<scaffold name="together">{modules}</scaffold>'
        imports = "".join(f"<d{index}/>" for index in range(len(documents)))
        system = ""
        if self._system:
            # Private, as it is in the other layouts.
            turn = f"<system>{escape(self._system)}</system>"
            system, imports = (
                f'<module name="rules" cache="false">{turn}</module>',
                f"<rules/>{imports}",
            )
        # A scaffold of all the documents opens the prompt, so no lead-in could suit it better.
        causal = not self._builder.spec.diffusion
        return self._builder.pml(
            parse_schema(f'<schema name="eval">{system}<user>{modules}</user></schema>'),
            parse_prompt(f'<prompt schema="eval">{imports}<user>{escape(text)}</user></prompt>'),
            positions="packed" if scaffold else "schema",
            span_encoding=self._encoding or ("head" if scaffold and causal else None),
        )

    def _clip(self, documents: Sequence[str], tokens: int) -> list[str]:
        """The first so many tokens of the documents; if negative, the last."""
        tokenizer, step, room = self._builder.tokenizer, 1 if tokens > 0 else -1, abs(tokens)
        kept = []
        for document in documents[::step]:
            if room > 1:
                ids = tokenizer.encode(document)[::step][: room - 1][::step]
                # A cut may fall inside a character.
                kept.append(tokenizer.decode(ids).strip("\ufffd").strip())
                room -= len(ids) + 1
        return [document for document in kept[::step] if document]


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
