"""What a span is encoded among: tokens that shape its KV, and that no request reads."""

from dataclasses import dataclass

from affix.engine.errors import RequestError
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Encoding, Shared
from affix.engine.text.assembly import markup_tokens
from affix.engine.text.parts import SpanEncoding
from affix.engine.text.tokenizer import Tokenizer
from affix.utils.memo import Memo

MAX_LEAD_IN_TOKENS = 2048
MAX_LEAD_IN_CHARACTERS = 32_768
_CACHED_CHARACTERS = 4_000_000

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


@dataclass(frozen=True, slots=True)
class Framing:
    head: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    lead_in: Encoding | None = None
    """Unlike `head` and `tail`, it is computed once for all spans, and stored with none."""

    def encoding(self, tokens: tuple[int, ...]) -> Encoding:
        return Encoding(
            self.head + tokens + self.tail, len(self.head), self.lead_in, len(self.tail)
        )

    def span(self, tokens: tuple[int, ...], id: str) -> Shared:
        """Placed where it is encoded."""
        encoding, start = self.encoding(tokens), len(self.head)
        return Shared(encoding, start, start + len(tokens), encoding.offset + start, id)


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
        self._primed: Memo[str, Framing] = Memo(_CACHED_CHARACTERS)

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
