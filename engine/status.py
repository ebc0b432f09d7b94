"""What an engine tells about itself. All of it crosses the link from a replica."""

from collections import Counter
from dataclasses import dataclass, field

from affix.policies.interface import EvictionState


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """Fixed for an engine's life."""

    identity: str
    """Hashes the weights, config, tokenizer and number types. Part of every cache key."""
    diffusion: bool
    absolute_positions: bool
    """Positions are learned, so a span's offset is part of its key."""
    movable_spans: bool
    """False under a RoPE scaling that depends on length, where spans are refused."""
    vocab_size: int
    max_model_len: int
    page_size: int
    pages: int
    kv_bytes_per_token: int
    device: str
    dtype: str
    shifted_logits: bool = False
    """A diffusion model whose row p predicts position p + 1, as Dream's does."""
    turn_marker: tuple[int, ...] = ()
    """The tokens with which the chat template hands the turn to the model."""
    layers: int = 1
    kv_dtype: str = ""
    quantization: str | None = None
    kernels: str = ""
    """What multiplies the weights, for people to read."""
    speculative_tokens: int = 0
    causal_block: int = 1
    """Above 1, a diffusion model sees only its own block of positions and the earlier ones."""
    tensor_parallel_size: int = 1
    longest_pass: int | None = None
    """The most rows that fit beside the pool, where passes can't be cut and memory is fixed."""
    hidden_size: int = 0
    discover: bool = False
    canvas_length: int = 0
    """If not 0, the prompt is causal, and the answer is denoised this many tokens at a time."""
    state_tokens: int = 0
    """How many tokens' slots a stored state of the recurrent layers fills."""
    effect_tokens: int = 0
    """The same for what is stored with a span: a state, and a transition in float16."""
    state_slots: int = 0
    """How many states can be computed on at once."""
    thin_pages: int = 0
    """Besides `pages`. They hold nothing of the windowed layers."""
    window: int = 0
    """The longest of those layers'."""
    reach_pages: int = 0
    """The whole pages that a window and a step take."""
    calibration: bytes = b""
    """Its digest, if there is one."""
    calibrated_reach: int = 0
    thin_bytes_per_token: int = 0
    tower_cost: float = 0.0
    """The vision tower's products for one of an image's tokens, over the text model's."""

    @property
    def recurrent(self) -> bool:
        return bool(self.state_tokens)

    @property
    def bidirectional(self) -> bool:
        return self.diffusion and self.causal_block == 1

    @property
    def unit_bytes(self) -> dict[str, int]:
        """The size of one page or slot, in each of `EngineStats.pools`."""
        return {
            "pages": self.page_size * self.kv_bytes_per_token,
            "thin_pages": self.page_size * self.thin_bytes_per_token,
            "state_slots": self.state_tokens * self.kv_bytes_per_token,
        }


@dataclass(frozen=True, slots=True)
class PageCounts:
    """`free`, `cached` (held by the cache alone) and `in_use` add up to `total`."""

    total: int
    free: int
    cached: int
    in_use: int


@dataclass(frozen=True, slots=True)
class Savings:
    """What reuse did for one tenant's prompts."""

    prompt_tokens: int = 0
    span_tokens: int = 0
    prefix_tokens: int = 0
    seconds: float = 0.0
    """The cached tokens, at the cost of prefill that had been measured when they were hit."""
    discoverable_tokens: int = 0
    """Computed tokens that `--discover` would have read from earlier requests."""

    def __add__(self, other: "Savings") -> "Savings":
        return Savings(
            self.prompt_tokens + other.prompt_tokens,
            self.span_tokens + other.span_tokens,
            self.prefix_tokens + other.prefix_tokens,
            self.seconds + other.seconds,
            self.discoverable_tokens + other.discoverable_tokens,
        )


@dataclass(slots=True)
class Counters:
    """Totals since the engine started."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    queried_tokens: int = 0
    """Prompt tokens of requests that were allowed to use the cache."""
    hit_tokens: Counter[str] = field(default_factory=Counter)
    """Cached tokens by the tier that held them: device, host or disk."""
    savings: dict[str, Savings] = field(default_factory=dict)
    """By tenant."""
    anchor_tokens: int = 0
    encoded_spans: int = 0
    evictions: int = 0
    preemptions: int = 0
    forward_passes: int = 0
    peak_pages_in_use: int = 0
    recomputes: int = 0
    recompute_seconds: float = 0.0
    """Time in the passes that open a diffusion block, anchor probes included."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int
    waiting: int
    queued_tokens: int
    """Prompt and span tokens that accepted requests have yet to compute."""
    seconds_per_token: float | None
    """The measured cost of prefill, once there has been some."""
    pages: PageCounts
    counters: Counters
    eviction: EvictionState = field(default_factory=EvictionState)
    thin_pages: PageCounts | None = None
    state_slots: PageCounts | None = None
    """Those that recurrent layers compute on. A cached state is in `pages`."""

    @property
    def pools(self) -> dict[str, PageCounts]:
        """Those that the model has, by their fields' names."""
        named = {name: getattr(self, name) for name in ("pages", "thin_pages", "state_slots")}
        return {name: counts for name, counts in named.items() if counts}
