"""Request bodies: parsed and checked, with errors that name the field."""

import difflib
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.limits import MAX_CONTAINERS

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
        for name, value in given.items():
            if name in known or name in cls.harmless:
                continue
            if name not in cls.neutral or cls.neutral[name] != value:
                raise _UnsupportedError(name, cls)
        return given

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
    return frozenset(field.alias or name for name, field in body.__pydantic_fields__.items())


class _UnsupportedError(ValueError):
    def __init__(self, name: str, body: type[Body]) -> None:
        self.name = name[:80]
        nearest = difflib.get_close_matches(self.name, body.model_fields, n=1, cutoff=0.75)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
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
    if isinstance(cause, _UnsupportedError):
        param = f"{path}.{cause.name}".removeprefix(".")
        return ApiError(message, param=param, code="unsupported_parameter")
    return ApiError(message, param=path or None)


def _check_containers(raw: bytes) -> None:
    """Millions of tiny arrays fit the size limit, and would hold up the process for seconds."""

    def too_many(text: bytes) -> bool:
        return text.count(b"[") + text.count(b"{") > MAX_CONTAINERS

    if too_many(raw) and too_many(_STRING.sub(b"", raw)):
        message = f"the body has more than {MAX_CONTAINERS} arrays and objects"
        raise ApiError(message, 413, code="body_too_large")
