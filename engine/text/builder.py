"""Builds layouts from messages, parts and PML."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, cast

from affix.engine.errors import RequestError
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Encoding, Layout, Private, Segment, Shared, clipped
from affix.engine.text.excerpts import Speller
from affix.engine.text.images import ImageReader
from affix.engine.text.parts import (
    Assembler,
    Content,
    Document,
    Framing,
    Matcher,
    Message,
    Part,
    Positions,
    SpanEncoding,
    SpanSource,
    markup_tokens,
    merged_parts,
    span_id,
)
from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.layout import Dialogue, lay_out
from affix.engine.text.tokenizer import Tokenizer
from affix.pml import Prompt, Schema
from affix.utils.memo import Memo

_CACHED_SPAN_CHARACTERS = 32_000_000
_CACHED_SCHEMA_SIZE = 64_000_000
WINDOW_TOKENS = 1024
"""Part of the keys of long documents. An excerpt whose KV is gone costs its whole window."""
MAX_LEAD_IN_TOKENS = 2048
MAX_LEAD_IN_CHARACTERS = 32_768
_CACHED_LEAD_IN_CHARACTERS = 4_000_000

# Behind the head alone, every span is encoded as if it opened the conversation, and in a prompt
# only one does. This has no name or figure that could turn up in an answer. Longer text helps
# many spans and hurts a lone one. It is part of every primed span's key, so a change to it turns
# stored KV into misses.
NEUTRAL_LEAD_IN = (
    "The weather in a region depends on its height, its distance from the sea and the direction of "
    "the prevailing wind. Where the ground rises, the air cools and gives up its moisture, so that "
    "the far side of a range is often drier than the near one.\n"
    "Most organisations keep rules that set out who may take a decision and how it is to be "
    "reviewed. Over time these rules are revised, partly because the work changes and partly "
    "because earlier versions proved difficult to apply in practice.\n"
    "Trade along the river grew during the following century, and several of the older settlements "
    "became market towns. Historians differ on the causes, although the surviving records suggest "
    "that the change was gradual.\n"
    "In the simplest case, the method compares two measurements and reports the difference between "
    "them. More elaborate forms were developed later, and some of them remain in use.\n"
)


class PromptBuilder:
    """Safe to call from several threads. Raises `RequestError` or `PMLError` on bad input."""

    def __init__(self, spec: ModelSpec, chat_template: str | None = None) -> None:
        """`chat_template` is Jinja text that takes the place of the model's own."""
        self.spec = spec
        chat_template = chat_template or (spec.vision.chat_template if spec.vision else None)
        self.tokenizer = Tokenizer(spec.folder, spec.eos_tokens, spec.mask_token, chat_template)
        self._template = self.tokenizer.template
        self.chat_template = self._template.source
        self._end = self.tokenizer.end_tokens if spec.masked_lm else ()
        # A template writes its own start token.
        self._chat_start = () if self.chat_template else self.tokenizer.start_tokens
        self.framings = Framings(spec, self.tokenizer)
        self.speller = Speller(self.tokenizer)
        self.images = ImageReader(spec, self.tokenizer)
        self._windows: Memo[tuple[str, Framing, int], list[Shared]] = Memo(_CACHED_SPAN_CHARACTERS)
        self._spans: Memo[tuple[str, Framing], Shared | None] = Memo(_CACHED_SPAN_CHARACTERS)
        self._schemas: Memo[tuple[bytes, Framing], CompiledSchema] = Memo(_CACHED_SCHEMA_SIZE)

    def image(self, file: bytes, span: bool = False) -> Part:
        """A part for the content of a PNG, JPEG or WebP file."""
        try:
            return Part("", span, image=self.images.read(file, ""))
        except ValueError as error:
            raise RequestError(f"the image {error}") from error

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
        documents: Sequence[Document] = (),
        matcher: Matcher | None = None,
        add_special_tokens: bool = False,
    ) -> Layout:
        spans = self._source(span_encoding, lead_in, matcher)
        pieces = self._template.render(
            messages,
            self.tokenizer.control_text,
            tools=tools,
            documents=documents,
            variables=template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        prompt = Assembler(self.tokenizer, self._chat_start, opens_prompt=True, spans=spans)
        prompt.add(pieces)
        opens_turn = add_generation_prompt and not continue_final_message
        own = prompt.finish()
        segments = self._started(own, self.tokenizer.start_tokens if add_special_tokens else ())
        length, total = (sum(map(len, each)) for each in (own, segments))
        return Layout(
            segments,
            self._suffix(suffix, spans),
            drops_first_space=opens_turn and self._turns_supply_a_space,
            inputs=clipped(prompt.inputs, 0, length, total - length),
        )

    def completion(
        self,
        prompt: str | Sequence[int] | Sequence[Part],
        *,
        suffix: Content | None = None,
        span_encoding: SpanEncoding | None = None,
        lead_in: str | None = None,
        matcher: Matcher | None = None,
        add_special_tokens: bool = True,
    ) -> Layout:
        """Control tokens count as such in a plain string, and nowhere else."""
        start = self.tokenizer.start_tokens if add_special_tokens else ()
        spans = self._source(span_encoding, lead_in, matcher)
        if isinstance(prompt, str):
            assembler = Assembler(self.tokenizer, opens_prompt=True, spans=spans)
            assembler.markup(prompt)
            segments = self._started(assembler.finish(), start)
        elif prompt and not isinstance(prompt[0], Part):
            given = Layout.of_tokens(tuple(cast(Sequence[int], prompt))).prompt
            segments = self._started(given, start if self.spec.masked_lm else ())
        else:
            assembler = Assembler(self.tokenizer, start, opens_prompt=True, spans=spans)
            assembler.add(cast(Sequence[Part], prompt))
            segments = assembler.finish()
            return Layout(segments, self._suffix(suffix, spans), inputs=tuple(assembler.inputs))
        return Layout(segments, self._suffix(suffix, spans))

    def pml(
        self,
        schema: Schema,
        prompt: Prompt,
        *,
        positions: Positions | None = None,
        span_encoding: SpanEncoding | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        lead_in: str | None = None,
        long_arguments: bool = False,
        dialogue: Dialogue | None = None,
        matcher: Matcher | None = None,
    ) -> Layout:
        if positions not in (None, "packed", "schema"):
            raise RequestError(f"positions must be packed or schema, not {positions!r}")
        others = (*dialogue.before, *dialogue.after) if dialogue else ()
        if any(part.image for each in others for part in merged_parts(each.content)):
            raise RequestError("a PML prompt's conversation can't hold images")
        default = "schema" if self.spec.position_encoding == "learned" else "packed"
        packed = (positions or default) == "packed"
        if long_arguments and not packed:
            raise RequestError('long_arguments needs positions "packed"')
        return lay_out(
            self.compile(schema, span_encoding, lead_in),
            prompt,
            dialogue or Dialogue(),
            self._source(span_encoding, lead_in, matcher),
            packed=packed,
            long_arguments=long_arguments,
            variables=template_kwargs,
            start=self._chat_start,
            end=self._end,
            turns_supply_a_space=self._turns_supply_a_space,
        )

    def schema_spans(
        self, schema: Schema, span_encoding: SpanEncoding | None = None
    ) -> list[Shared]:
        """A span for everything that the schema's prompts may find cached."""
        return self.compile(schema, span_encoding).spans()

    def schema_part(
        self, schema: Schema, id: str, span_encoding: SpanEncoding | None, lead_in: str | None
    ) -> Part:
        """One of the schema's spans, to be placed in any prompt, with its parameters empty."""
        slices = self.compile(schema, span_encoding, lead_in).slices_of(id)
        text = self.tokenizer.decode([token for span in slices for token in span.tokens])
        return Part(text, span=True, slices=slices)

    def compile(
        self, schema: Schema, span_encoding: SpanEncoding | None = None, lead_in: str | None = None
    ) -> CompiledSchema:
        framing = self.framings.declared(span_encoding, lead_in, schema.lead_in)
        return self._schemas.get(
            (schema.digest, framing),
            schema.size,
            lambda: CompiledSchema(schema, self.spec, self.tokenizer, framing),
        )

    def forget(self, schema: Schema) -> None:
        """Frees what `compile` has kept of a schema."""
        self._schemas.forget(lambda key: key[0] == schema.digest)

    def span(
        self, text: str, span_encoding: SpanEncoding | None = None, lead_in: str | None = None
    ) -> Shared | None:
        """The text as a span, placed where it is encoded. None if it has no tokens."""
        return self._span(text, self.framings.get(span_encoding, lead_in))

    def windows(self, text: str, framing: Framing, context: int) -> list[Shared]:
        """A document as one span, or if the context can't hold that, as several of one id."""

        def cut() -> list[Shared]:
            if not self.tokenizer.far_exceeds([text], context):
                whole = self._span(text, framing)
                if not whole or len(whole.encoding.tokens) <= context:
                    return [whole] if whole else []
            tokens, size = self.tokenizer.encode_in_pieces(text), min(WINDOW_TOKENS, context // 2)
            id = span_id(text)
            return [framing.span(tokens[at : at + size], id) for at in range(0, len(tokens), size)]

        return self._windows.get((text, framing, context), len(text), cut)

    def turn_marker(self) -> tuple[int, ...]:
        """The tokens with which the template hands the turn to the model, if it has any."""
        past = self.chat_template and self._template.between("user", "assistant")
        # A space at its end would be tokenized with the answer's first word.
        marker = markup_tokens(self.tokenizer, (past or "").rstrip(" "))
        # A past turn and a new one may open differently, as with `</think>` and `<think>`.
        for new in self._template.generation_prompts() if marker else ():
            pairs = zip(marker, markup_tokens(self.tokenizer, new), strict=False)
            marker = marker[: len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])] or marker
        return marker

    @cached_property
    def _turns_supply_a_space(self) -> bool:
        """Whether an answer, sent back without its first space, loses nothing by that."""

        def spelled(*answer: str) -> bytes:
            turns = [{"role": "assistant", "content": text} for text in answer]
            text = self._template.probe(
                [{"role": "user", "content": "?"}, *turns], add_generation_prompt=not answer
            )
            tokens = markup_tokens(self.tokenizer, text or "")
            return b"".join(map(self.tokenizer.token_bytes, tokens))

        generated, sent_back = spelled() + b" a", spelled("a")
        trimmed = self.tokenizer.strips_first_space and not spelled(" a").startswith(generated)
        return bool(sent_back) and (trimmed or sent_back.startswith(generated))

    def _span(self, text: str, framing: Framing) -> Shared | None:
        def encode() -> Shared | None:
            tokens = self.tokenizer.encode(text)
            return framing.span(tokens, span_id(text)) if tokens else None

        # An entry keeps its lead-in alive.
        weight = len(text) + (len(framing.lead_in.tokens) if framing.lead_in else 0)
        return self._spans.get((text, framing), weight, encode)

    def _source(
        self, span_encoding: SpanEncoding | None, lead_in: str | None, matcher: Matcher | None
    ) -> SpanSource:
        def place(part: Part) -> Sequence[Shared]:
            if part.slices:
                return part.slices
            framing = self.framings.declared(span_encoding, lead_in, part.lead_in)
            if part.image:
                return [framing.image(part.image)]
            return [span] if (span := self._span(part.text, framing)) else []

        self.framings.get(span_encoding, lead_in)  # Refused even if the prompt has no span.
        return SpanSource(place, matcher)

    def _suffix(self, suffix: Content | None, spans: SpanSource) -> tuple[Segment, ...]:
        parts = merged_parts(suffix or "")
        if parts and not self.spec.diffusion:
            raise RequestError("suffix needs a diffusion model, and this one is causal")
        assembler = Assembler(self.tokenizer, spans=spans)
        assembler.add(parts)
        assembler.tokens(self._end)
        return assembler.finish()

    def _started(
        self, segments: tuple[Segment, ...], start: tuple[int, ...]
    ) -> tuple[Segment, ...]:
        """Puts the start tokens first, unless they are there."""
        if not start or (segments and segments[0].tokens[: len(start)] == start):
            return segments
        assembler = Assembler(self.tokenizer, start)
        for segment in segments:
            if isinstance(segment, Private):
                assembler.tokens(segment.tokens)
            else:
                assembler.shared(segment)
        return assembler.finish()


class Framings:
    """One model's framings, by the names that requests give them."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self.head = _find_head(tokenizer)
        """How the model's prompts usually open."""
        self._spec = spec
        self._tokenizer = tokenizer
        self._default: SpanEncoding = (
            "alone" if spec.bidirectional and not spec.masked_lm else "primed"
        )
        self._primed: Memo[str, Framing] = Memo(_CACHED_LEAD_IN_CHARACTERS)

    def get(self, name: SpanEncoding | None = None, lead_in: str | None = None) -> Framing:
        if name not in (None, "primed", "head", "alone"):
            raise RequestError(f"span_encoding must be primed, head or alone, not {name!r}")
        if lead_in is not None and self._spec.bidirectional:
            raise RequestError("lead_in needs a causal model, and this is a diffusion model")
        name = name or self._default
        if lead_in is not None and name != "primed":
            raise RequestError(f"lead_in needs span_encoding primed, not {name}")
        if name == "alone":
            return Framing()
        if name == "primed" and self._spec.masked_lm:
            return Framing(self._tokenizer.start_tokens, self._tokenizer.end_tokens)
        if name == "head" or self._spec.bidirectional:
            return Framing(self.head)
        text = NEUTRAL_LEAD_IN if lead_in is None else lead_in
        return self._primed.get(text, len(text), lambda: self._behind(text))

    def declared(self, name: SpanEncoding | None, lead_in: str | None, own: str | None) -> Framing:
        """For text with a lead-in of its `own`, which wins so that what was warmed is found."""
        asked = self.get(name, lead_in)
        if own is None or name in ("head", "alone") or self._spec.bidirectional:
            return asked
        return self.get(name, own)

    def _behind(self, text: str) -> Framing:
        if len(text) > MAX_LEAD_IN_CHARACTERS:
            raise _too_long(len(text), "characters", MAX_LEAD_IN_CHARACTERS)
        # Or a span would be encoded as the rest of its last line.
        sample = self._tokenizer.encode(text if text[-1:] in ("", "\n") else text + "\n")
        if len(sample) > MAX_LEAD_IN_TOKENS:
            raise _too_long(len(sample), "tokens", MAX_LEAD_IN_TOKENS)
        tokens = self.head + sample
        return Framing(lead_in=Encoding(tokens, len(tokens)) if tokens else None)


def _find_head(tokenizer: Tokenizer) -> tuple[int, ...]:
    if opening := tokenizer.template.between(None, "user"):
        return markup_tokens(tokenizer, opening, opens_prompt=True)
    bos = tokenizer.bos_token
    return tokenizer.start_tokens or (() if bos is None else (bos,))


def _too_long(size: int, unit: str, limit: int) -> RequestError:
    return RequestError(f"lead_in has {size:,} {unit}, and the limit is {limit:,}")
