"""The options of a request to generate, as JSON. Field names follow OpenAI, then vLLM."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictInt, model_validator
from pydantic.json_schema import SkipJsonSchema

from affix.cluster.api import limits
from affix.cluster.api.bodies import (
    SHAPE,
    Body,
    Count,
    Depth,
    DocumentName,
    Fraction,
    Json,
    LeadIn,
    Name,
    Positive,
    UnsupportedFieldError,
    by_shape,
    tag,
)
from affix.engine.requests.request import AnchorSelector, DiffusionCache
from affix.engine.text.parts import Positions, SpanEncoding

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]
_Source = Annotated[str, Field(max_length=limits.MAX_JSON_SCHEMA_BYTES)]
_Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]

_REUSE_FIELDS = (
    *("cache", "cache_prompt", "cache_salt", "diffusion_cache", "span_encoding", "lead_in"),
    *("anchor_ratio", "anchor_selector", "anchor_depth", "positions", "long_arguments"),
    *("prompt_format", "discover"),
)


class ImageUrl(Body):
    harmless = frozenset({"detail", "format"})

    url: str = Field(description="A data URL, or an address on one of `--image-hosts`.")


def _url_object(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class ContentPart(Body):
    """Text or an image, which `span` marks as shared; a declared span's id; a document's name."""

    harmless = frozenset({"cache_control", "prompt_cache_breakpoint", "annotations"})

    type: Literal["text", "span", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_url_object)] = None
    span: bool = False
    id: Name | None = None
    collection: Name | None = None
    name: DocumentName | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = self.model_fields_set & {"text", "id", "collection", "name", "image_url"}
        if self.type == "image_url" and given != {"image_url"}:
            raise ValueError("an image part has `image_url`, and no `text`, `id` or `name`")
        if self.type == "text" and given != {"text"}:
            raise ValueError("a text part has `text` and no `id`, `collection` or `name`")
        if self.type == "span" and given not in ({"id"}, {"collection", "name"}):
            raise ValueError("a span part has `id` and no `text`, or else `collection` and `name`")
        return self


def prompt_shape(value: object) -> str:
    """Tells a union's member from the first element, so that only its errors are reported."""
    if isinstance(value, str):
        return SHAPE + "text"
    if not isinstance(value, list):
        return SHAPE + "other"
    if not value or isinstance(value[0], dict):
        return SHAPE + "parts"
    return SHAPE + ("batch" if isinstance(value[0], str | list) else "tokens")


_TextOrParts = (
    Annotated[str, tag("text")]
    | Annotated[list[ContentPart], Field(max_length=limits.MAX_PARTS, fail_fast=True), tag("parts")]
)
WrittenContent = Annotated[_TextOrParts, by_shape("a string or a list of parts", prompt_shape)]
_OnePrompt = _TextOrParts | Annotated[TokenIds, tag("tokens")]
_Batch = list[
    Annotated[_OnePrompt, by_shape("a string, token ids or a list of parts", prompt_shape)]
]
WrittenPrompts = Annotated[
    _OnePrompt
    | Annotated[_Batch, Field(max_length=limits.MAX_CHOICES, fail_fast=True), tag("batch")],
    by_shape("a string, token ids, a list of parts, or a batch of those", prompt_shape),
]


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(None, description="`name`, and `schema`.")


class StructuredOutputs(Body):
    harmless = frozenset({"disable_fallback"})
    neutral: ClassVar[Mapping[str, object]] = {
        "disable_any_whitespace": False,
        "disable_additional_properties": False,
    }

    json_schema: Json | _Source | None = Field(None, alias="json")
    json_object: bool = False
    choice: _Choices | None = None
    regex: _Source | None = None
    grammar: _Source | None = Field(None, description="GBNF, or llguidance's Lark.")


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class CommonOptions(Body):
    """The fields that every dialect takes under these names. An unknown field is ignored."""

    model_config = ConfigDict(json_schema_extra={"additionalProperties": True})
    harmless = frozenset(
        {"metadata", "priority", "request_id", "safety_identifier", "service_tier", "user"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )

    model: str | None = None
    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: Fraction = 1.0
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: Fraction = 0.0
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[Count, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    ignore_eos: bool = False
    chat_template_kwargs: Json | None = None

    store: bool = Field(True, description="False keeps the request and its KV off the disk.")
    cache: bool = True
    cache_salt: Name = ""
    discover: bool = Field(True, description="False opts out of the server's `--discover`.")
    anchor_ratio: Fraction | None = None
    anchor_selector: AnchorSelector = "attention"
    anchor_depth: Depth | None = None
    span_encoding: SpanEncoding | None = None
    lead_in: LeadIn | None = None

    block_length: Positive = 32
    confidence_threshold: Fraction = 0.9
    steps_per_block: Positive | None = None
    diffusion_cache: DiffusionCache | None = None

    ignored_fields: SkipJsonSchema[list[Name]] = Field([], max_length=limits.MAX_UNKNOWN_FIELDS)

    @classmethod
    def _unknown(cls, names: list[str]) -> Json:
        """Clients add fields of their own, but a mistyped reuse field changes what is shared."""
        if len(names) > limits.MAX_UNKNOWN_FIELDS:
            raise ValueError(f"the body has more than {limits.MAX_UNKNOWN_FIELDS} unknown fields")
        for name in names:
            snake = re.sub("(?<=[a-z])(?=[A-Z])|-", "_", name[:80]).lower()
            words = {"anchor", "anchors", "salt"}.intersection(snake.split("_"))
            near = difflib.get_close_matches(snake, _REUSE_FIELDS, 1, 0.4 if words else 0.75)
            if near:
                raise UnsupportedFieldError(name, *(each for each in near if each != name))
        return {"ignored_fields": [name[:80] for name in names]}

    @property
    def notes(self) -> Json:
        """For the response's `affix` field."""
        return {"ignored_fields": self.ignored_fields} if self.ignored_fields else {}

    def options(self, **more: Any) -> "GenerationOptions":
        """For a dialect with names of its own, whose values are `more`."""
        given = self.model_fields_set & CommonOptions.model_fields.keys()
        return GenerationOptions.model_construct(**{k: getattr(self, k) for k in given} | more)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class GenerationOptions(CommonOptions):
    """All the options, as the chat and completions routes take them."""

    harmless = CommonOptions.harmless | {
        *("guided_decoding_backend", "id_slot", "n_cache_reuse"),
        *("return_progress", "timings_per_token"),
    }
    neutral: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("allowed_token_ids", "audio", "function_call", "grammar", "json_schema")),
        "bad_words": [],
        "echo": False,
        "functions": [],
        "include_stop_str_in_output": False,
        "length_penalty": 1,
        "modalities": ["text"],
        "return_tokens_as_token_ids": False,
        "spaces_between_special_tokens": True,
        "use_beam_search": False,
    }
    nullable = frozenset({"max_tokens"})

    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: int = Field(1, ge=1, le=limits.MAX_N)
    best_of: Positive | None = Field(None, description="Accepted only if it equals `n`.")
    stream_options: StreamOptions = StreamOptions()
    prediction: Any = Field(
        None, description="`content` that the answer may largely repeat. It changes only speed."
    )
    stop: Annotated[
        list[Stop],
        Field(max_length=limits.MAX_STOPS, fail_fast=True),
        BeforeValidator(_listed, json_schema_input_type=Stop | list[Stop]),
    ] = Field([])
    stop_token_ids: TokenIds = Field([], max_length=limits.MAX_STOP_TOKENS)
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Positive | Literal[-1] | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_prompt_pieces: bool = False

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | _Source | None = None
    guided_choice: _Choices | None = None
    guided_regex: _Source | None = None
    guided_grammar: _Source | None = None

    cache_prompt: bool = Field(True, description="llama.cpp's name for `cache`.")
    positions: Positions | None = None
    prompt_format: Literal["text", "pml"] = "text"
    long_arguments: bool = Field(False, description="Lets a PML argument outgrow its `len`.")
    suffix: WrittenContent | None = None

    @model_validator(mode="after")
    def _settled(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("`best_of` is not supported, unless it equals `n`")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("`prompt_logprobs` can't be streamed")
        self.cache &= self.cache_prompt
        return self
