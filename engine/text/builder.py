"""Builds layouts from messages, parts and PML."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from affix.engine.errors import RequestError
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Encoding, Layout, Segment, Shared
from affix.engine.text.assembly import Assembler, markup_tokens
from affix.engine.text.memo import Memo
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
        self._head = self._find_head()
        self._spans: Memo[tuple[str, int], Shared | None] = Memo(_CACHED_SPAN_CHARACTERS)
        self._schemas: Memo[tuple[bytes, int], CompiledSchema] = Memo(_CACHED_SCHEMA_SIZE)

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
    ) -> Layout:
        pieces = self._template.render(
            messages,
            self.tokenizer.control_text,
            tools=tools,
            variables=template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        prompt = Assembler(self.tokenizer, self._chat_start, opens_prompt=True)
        self._add(prompt, pieces, span_encoding)
        return Layout(prompt.finish(), self._suffix(suffix, span_encoding))

    def completion(
        self,
        prompt: str | Sequence[int] | Sequence[Part],
        *,
        suffix: Content | None = None,
        span_encoding: SpanEncoding | None = None,
    ) -> Layout:
        """Control tokens count as such in a plain string, and nowhere else."""
        start = self.tokenizer.start_tokens
        if isinstance(prompt, str):
            tokens = markup_tokens(self.tokenizer, prompt, opens_prompt=True)
            segments = _started(tokens, start)
        elif prompt and not isinstance(prompt[0], Part):
            tokens = tuple(cast(Sequence[int], prompt))
            segments = _started(tokens, start if self.spec.masked_lm else ())
        else:
            assembler = Assembler(self.tokenizer, start, opens_prompt=True)
            self._add(assembler, cast(Sequence[Part], prompt), span_encoding)
            segments = assembler.finish()
        return Layout(segments, self._suffix(suffix, span_encoding))

    def pml(
        self,
        schema: Schema,
        prompt: Prompt,
        *,
        positions: Positions | None = None,
        span_encoding: SpanEncoding | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Layout:
        if positions not in (None, "packed", "schema"):
            raise RequestError(f"positions must be packed or schema, not {positions!r}")
        default = "schema" if self.spec.position_encoding == "learned" else "packed"
        return lay_out(
            self.compile(schema, span_encoding),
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

    def compile(self, schema: Schema, span_encoding: SpanEncoding | None = None) -> CompiledSchema:
        head = self.head(span_encoding)
        return self._schemas.get(
            (schema.digest, len(head)),
            schema.size,
            lambda: CompiledSchema(schema, self.spec, self.tokenizer, head),
        )

    def span(self, text: str, span_encoding: SpanEncoding | None = None) -> Shared | None:
        """The text as a span, placed where it is encoded. None if it has no tokens."""
        head = self.head(span_encoding)

        def encode() -> Shared | None:
            tokens = self.tokenizer.encode(text)
            return whole_span(head, tokens, span_id(text)) if tokens else None

        return self._spans.get((text, len(head)), len(text), encode)

    def head(self, span_encoding: SpanEncoding | None = None) -> tuple[int, ...]:
        """The tokens that spans are encoded behind."""
        if span_encoding not in (None, "head", "alone"):
            raise RequestError(f"span_encoding must be head or alone, not {span_encoding!r}")
        default = "alone" if self.spec.diffusion else "head"
        return self._head if (span_encoding or default) == "head" else ()

    def _find_head(self) -> tuple[int, ...]:
        if opening := self._template.between(None, "user"):
            return markup_tokens(self.tokenizer, opening, opens_prompt=True)
        bos = self.tokenizer.bos_token
        return self.tokenizer.start_tokens or (() if bos is None else (bos,))

    def _add(
        self, assembler: Assembler, pieces: Iterable[Fragment], span_encoding: SpanEncoding | None
    ) -> None:
        for piece in pieces:
            if isinstance(piece, str):
                assembler.markup(piece)
            elif not piece.span:
                assembler.text(piece.text)
            elif span := self.span(piece.text, span_encoding):
                assembler.shared(span)

    def _suffix(
        self, suffix: Content | None, span_encoding: SpanEncoding | None
    ) -> tuple[Segment, ...]:
        parts = merged_parts(suffix or "")
        if parts and not self.spec.diffusion:
            raise RequestError("suffix needs a diffusion model, and this one is causal")
        assembler = Assembler(self.tokenizer)
        self._add(assembler, parts, span_encoding)
        assembler.tokens(self._end)
        return assembler.finish()


def whole_span(head: tuple[int, ...], tokens: tuple[int, ...], id: str) -> Shared:
    encoding = Encoding(head + tokens, len(head))
    return Shared(encoding, len(head), len(encoding.tokens), len(head), id)


def _started(tokens: tuple[int, ...], start: tuple[int, ...]) -> tuple[Segment, ...]:
    return Layout.of_tokens(tokens if tokens[: len(start)] == start else start + tokens).prompt
