# ruff: noqa: F401
from pydantic import Field

from affix.cluster.api.bodies import Body, Depth, DocumentName, Fraction, LeadIn, Name, Seconds
from affix.cluster.api.generation.options import GenerationOptions as GenerationBody
from affix.cluster.api.generation.options import StructuredOutputs
from affix.cluster.api.tools.prompting import Function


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
