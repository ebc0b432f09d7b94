"""Rewrites layouts so that text which keeps recurring is read from shared spans."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from affix.engine.requests.layout import Layout, Private, Segment, Shared
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import span_id
from affix.policies.discovery.miner import MinedMatch, Recurring, SpanMiner

ANCHOR_RATIO = 0.2
"""The default for a request that holds a discovered span."""


@dataclass(frozen=True, slots=True)
class Discovered:
    scope: Hashable
    id: str
    text: str
    tokens: int
    uses: int
    created: float
    expires: float
    """Unix time. Each use puts it off."""
    shared: Shared


class SpanFinder:
    """Safe to call from several threads. A scope, such as (tenant, salt), shares nothing."""

    def __init__(
        self,
        builder: PromptBuilder,
        *,
        ttl: float = 600.0,
        max_tokens: int = 2**21,
        clock: Callable[[], float] = time.time,
    ) -> None:
        spec = builder.spec
        # Otherwise a span's KV is good at one offset only, and reuse would never repay it.
        self._enabled = spec.movable_spans and spec.position_encoding != "learned"
        self._tokenizer = builder.tokenizer
        self._framing = builder.framings.get()
        self._miner = SpanMiner(
            boundaries=self._tokenizer.control_tokens,
            head_tokens=len(self._framing.head + self._framing.tail),
            anchor_ratio=ANCHOR_RATIO,
            exact_prefixes=not spec.bidirectional,
            ttl=ttl,
            max_tokens=max_tokens,
            clock=clock,
        )
        self._shared: WeakKeyDictionary[Recurring, Shared] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def rewrite(self, layout: Layout, scope: Hashable, known_prefix_tokens: int = 0) -> Layout:
        """The same tokens at the same positions; `layout` itself if it holds no discovered span.

        The first `known_prefix_tokens` are cached exactly, and are left alone.
        """
        if not self._enabled:
            return layout
        tokens: list[int] = []
        open_parts = []
        for segment in layout.segments:
            start = max(len(tokens), known_prefix_tokens)
            tokens += segment.tokens
            if isinstance(segment, Private) and start < len(tokens):
                open_parts.append(range(start, len(tokens)))
        prompt_end = sum(map(len, layout.prompt))
        with self._lock:
            matches = self._miner.scan(scope, tokens, open_parts, prompt_end)
            if not matches:
                return layout
            matches.reverse()
            prompt = tuple(self._cut(layout.prompt, 0, matches))
            suffix = tuple(self._cut(layout.suffix, prompt_end, matches))
        return replace(layout, prompt=prompt, suffix=suffix)

    def spans(self, scope: Hashable | None = None) -> list[Discovered]:
        with self._lock:
            spans = [span for span in self._miner.spans() if scope in (None, span.scope)]
        return [self._describe(span) for span in spans]

    def forget(self, scope: Hashable, id: str) -> bool:
        """Whether there was such a span. Text that goes on recurring is discovered again."""
        with self._lock:
            spans = [span for span in self._miner.spans() if span.scope == scope]
            doomed = [span for span in spans if self._as_shared(span).span_id == id]
            for span in doomed:
                self._miner.forget(span)
        return bool(doomed)

    def expired(self) -> list[Discovered]:
        """The spans that lapsed since the last call."""
        with self._lock:
            spans = self._miner.lapsed()
        return [self._describe(span) for span in spans]

    def _cut(
        self, segments: tuple[Segment, ...], index: int, matches: list[MinedMatch]
    ) -> Iterator[Segment]:
        """`index` is the first token's in the layout. Takes matches off the end of the list."""
        for segment in segments:
            done = 0
            while matches and matches[-1].part.start < index + len(segment):
                span, offset, part = matches.pop()
                start = part.start - index
                if done < start:
                    yield Private(segment.tokens[done:start], segment.position + done)
                whole, position = self._as_shared(span), segment.position + start
                first = whole.start + offset
                yield Shared(whole.encoding, first, first + len(part), position, whole.span_id)
                done = start + len(part)
            if not done:
                yield segment
            elif done < len(segment):
                yield Private(segment.tokens[done:], segment.position + done)
            index += len(segment)

    def _as_shared(self, span: Recurring) -> Shared:
        if (shared := self._shared.get(span)) is None:
            tokens = tuple(span.tokens.tolist())
            id = span_id(self._tokenizer.decode(tokens))
            shared = self._shared[span] = self._framing.span(tokens, id)
        return shared

    def _describe(self, span: Recurring) -> Discovered:
        text = self._tokenizer.decode(span.tokens.tolist())
        with self._lock:
            shared = self._as_shared(span)
        expires = span.last_used + self._miner.ttl
        return Discovered(
            span.scope,
            span_id(text),
            text,
            len(span.tokens),
            span.uses,
            span.created,
            expires,
            shared,
        )
