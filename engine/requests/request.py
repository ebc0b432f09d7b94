"""What a caller asks of the engine. All of it crosses the link to a replica."""

import secrets
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from affix.engine.requests.layout import Layout

AnchorSelector = Literal["attention", "deviation", "first", "random"]
DiffusionCache = Literal["dual", "prefix", "none"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    max_tokens: int | None = None
    """Default: what the context and pool have room for (causal), or 256 (diffusion)."""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_after: tuple[str, ...] = ()
    """The tags that lead from the reasoning to the answer. Stop strings count only after them."""
    stop_after_opener: str = ""
    """If given, `stop_after` holds only for an answer that begins with this."""
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Report each token's log probability, with this many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt, which then bypasses cached KV. Allows `max_tokens` 0."""
    grammar: str | None = None
    """An llguidance grammar that the output must follow. Causal models only."""
    prediction: tuple[int, ...] = field(default=(), repr=False)
    """Tokens that the answer may largely repeat. They change its speed, and nothing else."""
    min_tokens: int = 0
    """Until there are this many, no end token is drawn and no stop string counts."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reuse:
    cache: bool = True
    salt: str = ""
    tenant: str = ""
    """Set by the server. Only requests with equal tenants and equal salts share KV."""
    persist: bool = True
    """If false, no KV of this request's undeclared text reaches the disk."""
    tag: str = ""
    """The stored response's id. Dropping it removes this request's KV from every tier."""
    declared: tuple[str, ...] = ()
    """The ids of its spans that the registry holds, whose KV never expires."""
    as_of: float = 0.0
    """When declared text was looked up for it. No KV is kept of what has been deleted since."""
    discover: bool = True
    """If false, it reads no KV that an engine with `discover` has kept from other prompts."""
    anchor_ratio: float | None = None
    """Default: 0 for causal models, 0.2 for diffusion models."""
    anchor_selector: AnchorSelector = "attention"
    anchor_depth: float = 1.0
    """The share of the layers, from the first, in which anchors are chosen and recomputed."""
    anchors_only: bool = False
    """An ablation for evaluation: span tokens that aren't anchors leave attention."""
    calibrated: bool = True
    """If false, an engine's calibration doesn't act on it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Denoising:
    block_length: int = 32
    confidence_threshold: float = 0.9
    steps_per_block: int | None = None
    cache: DiffusionCache | None = None
    """Default: "dual" if the request reads shared spans, and else "none", which is exact."""


@dataclass(frozen=True, slots=True)
class Resume:
    """What a request had produced elsewhere. Its outputs go on from there."""

    tokens: tuple[int, ...] = ()
    anchors: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Lora:
    """An adapter, as `inspect_adapter` describes it. An engine reads it when it is first used."""

    source: str
    commit: str | None
    """The hub's revision. None for a folder."""
    digest: bytes
    """Of its files. It enters the keys of the KV that it shapes."""
    invocation: tuple[int, ...] = ()
    """If given, it acts only from where these tokens last occur in the prompt."""


@dataclass(frozen=True, slots=True)
class Request:
    """One choice. OpenAI's `n` is n requests that differ in `choice` and `id`."""

    layout: Layout
    sampling: Sampling = field(default_factory=Sampling)
    reuse: Reuse = Reuse()
    denoising: Denoising = Denoising()
    choice: int = 0
    resume: Resume = Resume()
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    adapter: Lora | None = None
