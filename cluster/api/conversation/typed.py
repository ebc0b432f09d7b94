"""Objects that are told apart by their `type` or their shape, so that one member's errors show."""

from collections.abc import Callable, Mapping
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from affix.cluster.api import limits
from affix.cluster.api.bodies import SHAPE

Item = TypeVar("Item")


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
