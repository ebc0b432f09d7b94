"""From a draft to the engine's requests: declared text is matched, then other text discovered."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from affix.cluster.api import limits
from affix.cluster.api.access.gate import Exchange
from affix.cluster.api.openai.layouts import Draft
from affix.cluster.api.openai.protocol import GenerationBody
from affix.cluster.api.openai.references import label
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.service import Service
from affix.cluster.catalog.declared_text import DeclaredText, Match
from affix.engine.errors import RequestError
from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.capacity import fits
from affix.engine.requests.layout import Layout, last_tokens
from affix.engine.requests.request import Denoising, Request, Reuse, Sampling
from affix.engine.requests.validation import prepare
from affix.engine.text.discovery import ANCHOR_RATIO


class Prepared(NamedTuple):
    requests: list[Request]
    """`n` in a row for each prompt."""
    labels: dict[str, Json]
    """What the response adds about a span, by its id."""


async def prepare_requests(
    service: Service,
    exchange: Exchange,
    body: GenerationBody,
    draft: Draft,
    sampling: Sampling,
    token_cap: int | None = None,
) -> Prepared:
    """Each prompt is prepared here, once, so a bad one starts none of the others."""
    asking = _Asking(service, exchange.tenant, body, draft, sampling, token_cap)
    prompts, matched = await asking.matched() or (await asking.as_written(), {})
    labels = {id: label(match) for id, match in draft.references.documents.items()}
    labels |= {id: {"matched": True} | label(match) for id, match in matched.items()}
    # Callers may repeat their own request ids, and an engine's must differ.
    stem = f"{exchange.id}-{secrets.token_hex(4)}"
    requests: list[Request] = []
    for prompt in prompts:
        request = prompt
        if service.discovery and asking.discovers:
            request = await service.discovery.rewrite(prompt)
            found = _span_ids(request.layout) - _span_ids(prompt.layout)
            labels |= {id: {"discovered": True} for id in found}
        requests += [
            replace(request, choice=choice, id=f"{stem}-{len(requests) + choice}")
            for choice in range(body.n)
        ]
    return Prepared(requests, labels)


@dataclass(frozen=True, slots=True)
class _Asking:
    service: Service
    tenant: str
    body: GenerationBody
    draft: Draft
    sampling: Sampling
    token_cap: int | None
    """Takes the place of a missing `max_tokens`, if there is room for it."""

    @property
    def discovers(self) -> bool:
        """Discovered spans are encoded the default way, so asking for a way opts out."""
        default = self.body.span_encoding is None and self.body.lead_in is None
        return default and self.service.discovery is not None

    async def as_written(self) -> list[PreparedRequest]:
        return [self._prepare(layout, {}) for layout in await self.draft.lay_out(None)]

    async def matched(self) -> tuple[list[PreparedRequest], Mapping[str, Match]] | None:
        """None if matching is off, or if it would get the request refused."""
        if not (matcher := await self._matcher()):
            return None
        layouts = await self.draft.lay_out(matcher)
        try:
            prompts = [self._prepare(layout, matcher.found) for layout in layouts]
        except RequestError:
            if not matcher.found:
                raise
            return None  # A span's ends may cost a token each.
        info = self.service.backend.info
        if matcher.found and not all(
            fits(each, info) and len(each.layout.shared) <= limits.MAX_SPANS for each in prompts
        ):
            return None
        return prompts, matcher.found

    async def _matcher(self) -> DeclaredText | None:
        exact = not self.body.cache or self.body.anchor_ratio == 1
        if exact or self.sampling.prompt_logprobs is not None:
            return None
        return await self.service.catalog.matcher(self.tenant, everything=self.discovers)

    def _prepare(self, layout: Layout, matched: Mapping[str, Match]) -> PreparedRequest:
        body, info = self.body, self.service.backend.info
        if keep := body.truncate_prompt_tokens:
            room = info.max_model_len - (self.sampling.max_tokens or 1)
            layout = last_tokens(layout, max(1, room) if keep < 0 else keep)
        denoising = Denoising(
            block_length=body.block_length,
            confidence_threshold=body.confidence_threshold,
            steps_per_block=body.steps_per_block,
            cache=body.diffusion_cache,
        )
        request = Request(layout, self.sampling, self._reuse(layout, matched), denoising)
        usual = self.token_cap or self.service.request_defaults.get("max_tokens")
        if (
            self.sampling.max_tokens is None
            and usual
            and layout.extent + usual <= info.max_model_len
        ):
            sampling = replace(self.sampling, max_tokens=int(usual))
            if fits(limited := prepare(replace(request, sampling=sampling), info), info):
                return limited
        return prepare(request, info)

    def _reuse(self, layout: Layout, matched: Mapping[str, Match]) -> Reuse:
        """The request's anchors, else the most that its collections ask for, else the server's."""
        body, named, ids = self.body, self.draft.references.documents, _span_ids(layout)
        owners = [each[id].owner for each in (named, matched) for id in ids & each.keys()]
        ratios = [owner.anchor_ratio for owner in owners if owner.anchor_ratio is not None]
        depths = [owner.anchor_depth for owner in owners if owner.anchor_depth is not None]
        # Text that lacks `match` was found for discovery, and gets its default.
        unasked = any(not matched[id].owner.match for id in ids & matched.keys())
        choices = (
            body.anchor_ratio,
            max(ratios, default=None),
            self.service.options.anchor_ratio,
            ANCHOR_RATIO if unasked else None,
        )
        own_depth = "anchor_depth" in body.model_fields_set or self.service.backend.info.diffusion
        return Reuse(
            cache=body.cache,
            salt=body.cache_salt,
            tenant=self.tenant,
            anchor_ratio=next((ratio for ratio in choices if ratio is not None), None),
            anchor_selector=body.anchor_selector,
            anchor_depth=body.anchor_depth if own_depth else max(depths, default=1.0),
        )


def _span_ids(layout: Layout) -> set[str]:
    return {span.span_id for span in layout.shared}
