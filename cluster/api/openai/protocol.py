"""The JSON that callers send. Field names follow OpenAI, then vLLM."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from affix.cluster.api import limits
from affix.cluster.api.bodies import SHAPE, Body
from affix.cluster.api.conversation.typed import by_shape, tag
from affix.engine.requests.request import AnchorSelector, DiffusionCache
from affix.engine.text.framing import MAX_LEAD_IN_CHARACTERS
from affix.engine.text.parts import Positions, SpanEncoding

Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARACTERS)]
DocumentName = Annotated[str, Field(min_length=1, max_length=limits.MAX_DOCUMENT_NAME_CHARACTERS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Depth = Annotated[float, Field(ge=0.1, le=1)]
LeadIn = Annotated[
    str,
    Field(max_length=MAX_LEAD_IN_CHARACTERS, description="Sample text to encode spans behind."),
]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Seconds = Annotated[float, Field(gt=0, le=1e10)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_LOGPROBS)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]


class ContentPart(Body):
    """Text, which `span` marks as shared; a declared span's id; or a document's name."""

    harmless = frozenset({"cache_control", "prompt_cache_breakpoint", "annotations"})

    type: Literal["text", "span"]
    text: str | None = None
    span: bool = False
    id: Name | None = None
    collection: Name | None = None
    name: DocumentName | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = self.model_fields_set & {"text", "id", "collection", "name"}
        if self.type == "text" and given != {"text"}:
            raise ValueError("a text part has `text` and no `id`, `collection` or `name`")
        if self.type == "span" and given not in ({"id"}, {"collection", "name"}):
            raise ValueError("a span part has `id` and no `text`, or else `collection` and `name`")
        return self


def _shape(value: object) -> str:
    """Tells a union's member from the first element, so that only its errors are reported."""
    if isinstance(value, str):
        return SHAPE + "text"
    if not isinstance(value, list):
        return SHAPE + "other"
    if not value or isinstance(value[0], dict):
        return SHAPE + "parts"
    return SHAPE + ("batch" if isinstance(value[0], str | list) else "tokens")


_Text = Annotated[str, tag("text")]
_Tokens = Annotated[TokenIds, tag("tokens")]
_Parts = Annotated[
    list[ContentPart], Field(max_length=limits.MAX_PARTS, fail_fast=True), tag("parts")
]
Content = Annotated[_Text | _Parts, by_shape("a string or a list of parts", _shape)]
OnePrompt = Annotated[
    _Text | _Tokens | _Parts, by_shape("a string, token ids or a list of parts", _shape)
]
_Batch = Annotated[
    list[OnePrompt], Field(max_length=limits.MAX_CHOICES, fail_fast=True), tag("batch")
]
Prompts = Annotated[
    _Text | _Tokens | _Parts | _Batch,
    by_shape("a string, token ids, a list of parts, or a batch of those", _shape),
]


class FunctionCall(Body):
    harmless = frozenset({"parsed_arguments"})

    name: Name
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    harmless = frozenset({"index", "provider_specific_fields", "cache_control"})

    id: Name | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Body):
    harmless = frozenset(
        {"annotations", "parsed", "cache_control", "provider_specific_fields", "id", "status"}
        # Other spellings of reasoning, which clients send beside the one that they were given.
        | {"thinking_blocks", "reasoning_details", "reasoning_items"}
    )
    neutral: ClassVar[Mapping[str, object]] = {"images": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: Name | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_call_id: Name | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message can have `tool_calls`")
        return self


class ChatDocument(BaseModel):
    """Any other field, such as `title`, goes to the chat template."""

    model_config = ConfigDict(extra="allow")

    text: str


class Function(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: Name


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedList(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=limits.MAX_TOOLS, fail_fast=True)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


def _choice_shape(value: object) -> str:
    allows = isinstance(value, dict) and value.get("type") == "allowed_tools"
    return SHAPE + "allowed" if allows else _shape(value)


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], tag("text")]
    | Annotated[NamedTool, tag("other")]
    | Annotated[AllowedTools, tag("allowed")],
    by_shape("'none', 'auto', 'required' or a function", _choice_shape),
]


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(None, description="`name`, and `schema`.")


Source = Annotated[str, Field(max_length=limits.MAX_JSON_SCHEMA_BYTES)]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True)]


class StructuredOutputs(Body):
    harmless = frozenset({"disable_fallback"})
    neutral: ClassVar[Mapping[str, object]] = {
        "disable_any_whitespace": False,
        "disable_additional_properties": False,
    }

    json_schema: dict[str, Any] | Source | None = Field(None, alias="json")
    json_object: bool = False
    choice: Choices | None = None
    regex: Source | None = None
    grammar: Source | None = Field(None, description="GBNF, or llguidance's Lark.")


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


class CommonBody(Body):
    """The fields that every dialect takes under these names."""

    harmless = frozenset(
        {
            "metadata",
            "priority",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "request_id",
            "safety_identifier",
            "service_tier",
            "user",
        }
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
    chat_template_kwargs: dict[str, Any] | None = None

    cache: bool = True
    cache_salt: Name = ""
    anchor_ratio: Fraction | None = None
    anchor_selector: AnchorSelector = "attention"
    anchor_depth: Depth = 1.0
    span_encoding: SpanEncoding | None = None
    lead_in: LeadIn | None = None

    block_length: Positive = 32
    confidence_threshold: Fraction = 0.9
    steps_per_block: Positive | None = None
    diffusion_cache: DiffusionCache = "dual"

    def common_fields(self) -> dict[str, Any]:
        """Those that the caller gave."""
        given = self.model_fields_set & CommonBody.model_fields.keys()
        return {name: getattr(self, name) for name in given}


class GenerationBody(CommonBody):
    """What the chat and completions routes share."""

    harmless = CommonBody.harmless | {
        "store",
        "guided_decoding_backend",
        "id_slot",
        "n_cache_reuse",
        "return_progress",
        "timings_per_token",
    }
    neutral: ClassVar[Mapping[str, object]] = {
        "bad_words": [],
        "echo": False,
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
    guided_json: dict[str, Any] | Source | None = None
    guided_choice: Choices | None = None
    guided_regex: Source | None = None
    guided_grammar: Source | None = None

    cache_prompt: bool = Field(True, description="llama.cpp's name for `cache`.")
    positions: Positions | None = None
    prompt_format: Literal["text", "pml"] = "text"
    long_arguments: bool = Field(False, description="Lets a PML argument outgrow its `len`.")
    suffix: Content | None = None

    @model_validator(mode="after")
    def _settled(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("`best_of` is not supported, unless it equals `n`")
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("`prompt_logprobs` can't be streamed")
        self.cache &= self.cache_prompt
        return self


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    documents: list[ChatDocument] = Field([], max_length=limits.MAX_SPANS, fail_fast=True)
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    verbosity: Literal["low", "medium", "high"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs: true`")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("`add_generation_prompt` and `continue_final_message` conflict")
        return self


class CompletionBody(GenerationBody):
    prompt: Prompts
    logprobs: TopCount | None = None
    echo: bool = False


class RetentionBody(Body):
    """How a schema or span is kept."""

    nullable = frozenset({"ttl"})

    ttl: Seconds | None = Field(None, description="Seconds from now; null never expires.")
    pin: bool | None = Field(None, description="Holds its KV against eviction.")
    warm: bool = Field(False, description="Encodes it before answering.")
    cache_salt: Name = Field("", description="The salt to pin and warm under.")


class SpanBody(RetentionBody):
    text: str
    lead_in: LeadIn | None = None
    match: bool | None = Field(None, description="Makes its text in any prompt this span.")
