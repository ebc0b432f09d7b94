"""Request bodies: parsed and checked, with errors that name the field."""

import difflib
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, from_json

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError, quote
from affix.engine.text.builder import MAX_LEAD_IN_CHARACTERS

Json = dict[str, Any]
Item = TypeVar("Item")

Name = Annotated[str, Field(max_length=limits.MAX_NAME_CHARACTERS)]
DocumentName = Annotated[str, Field(min_length=1, max_length=limits.MAX_DOCUMENT_NAME_CHARACTERS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Depth = Annotated[float, Field(ge=0.1, le=1)]
Seconds = Annotated[float, Field(gt=0, le=1e10)]
LeadIn = Annotated[
    str,
    Field(max_length=MAX_LEAD_IN_CHARACTERS, description="Sample text to encode spans behind."),
]

SHAPE = "shape:"
"""Starts the tag of a union's member. Tags appear in pydantic's error paths, and not in ours."""

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Body(BaseModel):
    """A JSON object in which null means "not given", and an unknown field is refused."""

    model_config = ConfigDict(
        allow_inf_nan=False, json_schema_extra={"additionalProperties": False}
    )

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Fields that other servers know and that can't change a result. They are ignored."""
    neutral: ClassVar[Mapping[str, object]] = {}
    """Unsupported fields, each with the value at which it does nothing and is accepted."""
    nullable: ClassVar[frozenset[str]] = frozenset()
    """Fields whose null differs from their absence."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {k: v for k, v in data.items() if v is not None or k in cls.nullable}
        known = _field_names(cls)
        for name, neutral in cls.neutral.items():
            if name not in known and given.get(name, neutral) != neutral:
                raise UnsupportedFieldError(name)
        unknown = [name for name in given if name not in known and name not in cls.neutral]
        return given | cls._unknown(unknown) if unknown else given

    @classmethod
    def _unknown(cls, names: list[str]) -> Json:
        """Refuses fields that it doesn't know, or gives the fields that note them."""
        nearest = difflib.get_close_matches(names[0][:80], cls.model_fields, n=1, cutoff=0.75)
        raise UnsupportedFieldError(names[0], *nearest)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        _check_containers(raw)
        try:
            data = from_json(raw.removeprefix(_BYTE_ORDER_MARK), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}", code="invalid_json") from None
        if not isinstance(data, dict):
            raise ApiError("the body must be a JSON object")
        return cls.of(data)

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise invalid_field(error.errors(include_url=False)[0]) from None


@cache
def _field_names(body: type[Body]) -> frozenset[str]:
    return body.harmless | {field.alias or name for name, field in body.model_fields.items()}


class UnsupportedFieldError(ValueError):
    def __init__(self, name: str, meant: str = "") -> None:
        self.name = name[:80]
        hint = f"; did you mean {meant!r}?" if meant else ""
        super().__init__(f"the field {quote(name)} is not supported{hint}")


def invalid_field(details: ErrorDetails) -> ApiError:
    path = ""
    for step in details["loc"]:
        if isinstance(step, int):
            path += f"[{step}]"
        elif not step.startswith(SHAPE):
            path += f".{step[:80]}"
    path = path.removeprefix(".")
    cause = details.get("ctx", {}).get("error")
    reason = str(cause) if isinstance(cause, ValueError) else details["msg"]
    if details["type"] == "model_type":
        reason = "Input should be an object"
    message = f"{path}: {reason}" if path else reason
    if isinstance(cause, UnsupportedFieldError):
        param = f"{path}.{cause.name}".removeprefix(".")
        return ApiError(message, param=param, code="unsupported_parameter")
    return ApiError(message, param=path or None)


def _check_containers(raw: bytes) -> None:
    """Millions of tiny arrays fit the size limit, and would hold up the process for seconds."""

    def too_many(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") > limits.MAX_CONTAINERS

    if too_many(raw) and too_many(_STRING.sub(b"", raw)):
        message = f"the body has more than {limits.MAX_CONTAINERS} arrays and objects"
        raise ApiError(message, 413, code="body_too_large")


class Loose(BaseModel):
    """Clients send these back with fields of their own, which change no result."""

    model_config = ConfigDict(allow_inf_nan=False)


def by_type(
    expected: str, tags: Mapping[str | None, str], otherwise: str | None = None
) -> Discriminator:
    """For a union whose members are marked with `tag`. `tags` gives each `type`'s."""

    def choose(value: object) -> str | None:
        kind = value.get("type") if isinstance(value, dict) else 0
        name = tags.get(kind, otherwise) if kind is None or isinstance(kind, str) else None
        return name and SHAPE + name

    return Discriminator(
        choose, custom_error_type="type", custom_error_message=f"only {expected} are supported"
    )


def by_shape(expected: str, choose: Callable[[object], str]) -> Discriminator:
    message = f"Input should be {expected}"
    return Discriminator(choose, custom_error_type="shape", custom_error_message=message)


def tag(name: str) -> Tag:
    return Tag(SHAPE + name)


def _shape(value: object) -> str:
    return SHAPE + ("text" if isinstance(value, str) else type(value).__name__)


TextOr = Annotated[
    Annotated[str, tag("text")]
    | Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES, fail_fast=True), tag("list")],
    by_shape("a string or a list", _shape),
]
