"""Makes sequences of requests. It touches nothing of a running engine, so any thread may do it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from affix.engine.decoding.grammar import Constraint, Grammars
from affix.engine.decoding.sequence import (
    Answer,
    SamplingState,
    SequenceState,
    Submission,
    stop_tokens,
)
from affix.engine.errors import RequestError
from affix.engine.requests.arrangement import PreparedRequest, arrange_alone
from affix.engine.requests.cache_keys import AnchorChoice, AnchorMemo, PrefixChain, excerpt_pages
from affix.engine.requests.layout import Layout, Shared
from affix.engine.requests.request import Request, Reuse
from affix.engine.requests.validation import (
    check_capacity,
    check_span_capacity,
    check_spans,
    prepare,
)
from affix.engine.status import EngineInfo
from affix.engine.text.tokenizer import Tokenizer
from affix.kvstore.device.cache import PageTable
from affix.kvstore.entries import CacheEntry


class _Common(NamedTuple):
    """What the choices of one prompt start from."""

    request: PreparedRequest
    sampling: SamplingState
    chain: PrefixChain
    excerpts: dict[bytes, dict[int, CacheEntry]]


class InputProcessor:
    """Its methods raise `RequestError`."""

    def __init__(self, info: EngineInfo, tokenizer: Tokenizer, anchor_ratio: float | None) -> None:
        self.grammars = Grammars(tokenizer, info.vocab_size)
        # A diffusion model's anchors depend on its masks, so no later turn has the same.
        self.anchor_memo = None if info.diffusion else AnchorMemo()
        self._info = info
        self._tokenizer = tokenizer
        self._anchor_ratio = anchor_ratio

    def requests(self, requests: Sequence[Request]) -> list[SequenceState]:
        start = cache(self.grammars.start)
        submissions = cache(Submission)
        prompts: dict[tuple[int, ...], _Common] = {}
        sequences = []
        for request in requests:
            parts = (
                request.layout,
                request.sampling,
                request.reuse,
                request.denoising,
                request.adapter,
            )
            if (key := tuple(map(id, parts))) not in prompts:
                prepared, grammar = self._prepare(request), request.sampling.grammar
                prompts[key] = self._common(prepared, start(grammar) if grammar else None)
            common = prompts[key]
            own = replace(
                common.request, choice=request.choice, resume=request.resume, id=request.id
            )
            sequences.append(self._sequence(own, common, submissions(request.reuse.tenant)))
        return sequences

    def spans(self, spans: Sequence[Shared], reuse: Reuse, background: bool) -> list[SequenceState]:
        """A sequence for each span, which only warms it. That counts as declaring it."""
        check_spans(spans, self._info)
        submission = Submission(reuse.tenant, warming=True, background=background)
        sequences = []
        for span in spans:
            arrangement = arrange_alone(span, reuse, self._info)
            check_span_capacity(arrangement.shared, self._info)
            declared = replace(reuse, declared=(span.span_id,))
            request = PreparedRequest(Layout((span,)), reuse=declared, arrangement=arrangement)
            sequences.append(self._sequence(request, self._common(request, None), submission))
        return sequences

    def _prepare(self, request: Request) -> PreparedRequest:
        if request.reuse.anchor_ratio is None and self._anchor_ratio is not None:
            reuse = replace(request.reuse, anchor_ratio=self._anchor_ratio)
            request = replace(request, reuse=reuse)
        return check_capacity(prepare(request, self._info), self._info)

    def _common(self, request: PreparedRequest, constraint: Constraint | None) -> _Common:
        info, tenant = self._info, request.reuse.tenant
        chain = PrefixChain(request.arrangement, tenant, info.page_size, info.causal_block)
        ends = [
            end for end in stop_tokens(request.sampling, self._tokenizer) if end < info.vocab_size
        ]
        excerpts = excerpt_pages(request.arrangement, info.page_size)
        return _Common(request, SamplingState(request, constraint, ends), chain, excerpts)

    def _sequence(
        self, request: PreparedRequest, common: _Common, submission: Submission
    ) -> SequenceState:
        sampling, chain = common.sampling.for_choice(request.choice), common.chain.copy()
        for token in request.resume.tokens:
            sampling.record(token)
        anchors = AnchorChoice(request, chain, self.anchor_memo)
        chain.extend(request.resume.tokens, request.layout.prompt_end)
        answer = Answer(request, self._tokenizer)
        if answer.finished:
            raise RequestError("The request to resume had already finished.")
        pages = PageTable(self._info.page_size)
        return SequenceState(
            request, answer, sampling, chain, anchors, pages, submission, common.excerpts
        )
