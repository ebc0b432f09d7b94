"""Builds layouts from messages, parts and PML."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from affix.engine.errors import RequestError
from affix.engine.memo import Memo
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Layout, Segment, Shared
from affix.engine.text.assembly import Assembler, markup_tokens
from affix.engine.text.framing import Framing, Framings
from affix.engine.text.parts import (
    Content,
    Message,
    Part,
    Positions,
    SpanEncoding,
    merged_parts,
    span_id,
)
from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.layout import lay_out
from affix.engine.text.template import Fragment
from affix.engine.text.tokenizer import Tokenizer
from affix.pml import Prompt, Schema

_CACHED_SPAN_CHARACTERS = 32_000_000
_CACHED_SCHEMA_SIZE = 64_000_000

_Framer = Callable[[str | None], Framing]
"""A request's framing for a span, given the span's own lead-in."""


class PromptBuilder:
    """Safe to call from several threads. Raises `RequestError` or `PMLError` on bad input."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.tokenizer = Tokenizer(spec.folder, spec.eos_tokens, spec.mask_token)
        self._template = self.tokenizer.template
        self.chat_template = self._template.source
        self._end = self.tokenizer.end_tokens if spec.masked_lm else ()
        # A template writes its own start token.
        self._chat_start = () if self.chat_template else self.tokenizer.start_tokens
        self.framings = Framings(spec, self.tokenizer)
        self._spans: Memo[tuple[str, Framing], Shared | None] = Memo(_CACHED_SPAN_CHARACTERS)
        self._schemas: Memo[tuple[bytes, Framing], CompiledSchema] = Memo(_CACHED_SCHEMA_SIZE)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        suffix: Content | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        span_encoding: SpanEncoding | None = None,
        lead_in: str | None = None,
    ) -> Layout:
        framer = self._framer(span_encoding, lead_in)
        pieces = self._template.render(
            messages,
            self.tokenizer.control_text,
            tools=tools,
            variables=template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        prompt = Assembler(self.tokenizer, self._chat_start, opens_prompt=True)
        self._add(prompt, pieces, framer)
        return Layout(prompt.finish(), self._suffix(suffix, framer))

    def completion(
        self,
        prompt: str | Sequence[int] | Sequence[Part],
        *,
        suffix: Content | None = None,
        span_encoding: SpanEncoding | None = None,
        lead_in: str | None = None,
    ) -> Layout:
        """Control tokens count as such in a plain string, and nowhere else."""
        start, framer = self.tokenizer.start_tokens, self._framer(span_encoding, lead_in)
        if isinstance(prompt, str):
            tokens = markup_tokens(self.tokenizer, prompt, opens_prompt=True)
            segments = _started(tokens, start)
        elif prompt and not isinstance(prompt[0], Part):
            tokens = tuple(cast(Sequence[int], prompt))
            segments = _started(tokens, start if self.spec.masked_lm else ())
        else:
            assembler = Assembler(self.tokenizer, start, opens_prompt=True)
            self._add(assembler, cast(Sequence[Part], prompt), framer)
            segments = assembler.finish()
        return Layout(segments, self._suffix(suffix, framer))

    def pml(
        self,
        schema: Schema,
        prompt: Prompt,
        *,
        positions: Positions | None = None,
        span_encoding: SpanEncoding | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        lead_in: str | None = None,
    ) -> Layout:
        if positions not in (None, "packed", "schema"):
            raise RequestError(f"positions must be packed or schema, not {positions!r}")
        default = "schema" if self.spec.position_encoding == "learned" else "packed"
        return lay_out(
            self.compile(schema, span_encoding, lead_in),
            prompt,
            packed=(positions or default) == "packed",
            variables=template_kwargs,
            start=self._chat_start,
            end=self._end,
        )

    def schema_spans(
        self, schema: Schema, span_encoding: SpanEncoding | None = None
    ) -> list[Shared]:
        """A span for everything that the schema's prompts may find cached."""
        return self.compile(schema, span_encoding).spans()

    def compile(
        self, schema: Schema, span_encoding: SpanEncoding | None = None, lead_in: str | None = None
    ) -> CompiledSchema:
        framing = self.framings.declared(span_encoding, lead_in, schema.lead_in)
        return self._schemas.get(
            (schema.digest, framing),
            schema.size,
            lambda: CompiledSchema(schema, self.spec, self.tokenizer, framing),
        )

    def span(
        self, text: str, span_encoding: SpanEncoding | None = None, lead_in: str | None = None
    ) -> Shared | None:
        """The text as a span, placed where it is encoded. None if it has no tokens."""
        return self._span(text, self.framings.get(span_encoding, lead_in))

    def head(self, span_encoding: SpanEncoding | None = None) -> tuple[int, ...]:
        """The opening that spans are encoded behind, a lead-in's sample text aside."""
        framing = self.framings.get(span_encoding)
        return self.framings.head if framing.lead_in else framing.head

    def turn_marker(self) -> tuple[int, ...]:
        """The tokens with which the template hands the turn to the model, if it has any."""
        marker = self.chat_template and self._template.between("user", "assistant")
        # A space at its end would be tokenized with the answer's first word.
        return markup_tokens(self.tokenizer, (marker or "").rstrip(" "))

    def _span(self, text: str, framing: Framing) -> Shared | None:
        def encode() -> Shared | None:
            tokens = self.tokenizer.encode(text)
            return framing.span(tokens, span_id(text)) if tokens else None

        # An entry keeps its lead-in alive.
        weight = len(text) + (len(framing.lead_in.tokens) if framing.lead_in else 0)
        return self._spans.get((text, framing), weight, encode)

    def _framer(self, span_encoding: SpanEncoding | None, lead_in: str | None) -> _Framer:
        self.framings.get(span_encoding, lead_in)  # Refused even if the prompt has no span.
        return partial(self.framings.declared, span_encoding, lead_in)

    def _add(self, assembler: Assembler, pieces: Iterable[Fragment], framer: _Framer) -> None:
        for piece in pieces:
            if isinstance(piece, str):
                assembler.markup(piece)
            elif not piece.span:
                assembler.text(piece.text)
            elif span := self._span(piece.text, framer(piece.lead_in)):
                assembler.shared(span)

    def _suffix(self, suffix: Content | None, framer: _Framer) -> tuple[Segment, ...]:
        parts = merged_parts(suffix or "")
        if parts and not self.spec.diffusion:
            raise RequestError("suffix needs a diffusion model, and this one is causal")
        assembler = Assembler(self.tokenizer)
        self._add(assembler, parts, framer)
        assembler.tokens(self._end)
        return assembler.finish()


def _started(tokens: tuple[int, ...], start: tuple[int, ...]) -> tuple[Segment, ...]:
    return Layout.of_tokens(tokens if tokens[: len(start)] == start else start + tokens).prompt
