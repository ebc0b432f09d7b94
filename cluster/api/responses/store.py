"""A tenant's stored responses. Each holds its own turn, and the id of the one before.

A turn is kept for as long as any later one needs it, unless it is deleted. The conversation then
goes on without it.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import BaseModel, TypeAdapter
from pydantic_core import from_json, to_json

from affix.actors.registry.interface import StoredResponse
from affix.cluster.api import limits
from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.responses.protocol import Item, MessageItem, Reference, ResponsesBody
from affix.cluster.api.service import Service
from affix.cluster.routing.interface import UnavailableError

logger = logging.getLogger(__name__)

# An answer that is ready waits no longer for a registry that hangs.
_KEEPING_SECONDS = 5
# An item's id has its response's in it.
_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d*")
_ITEMS = TypeAdapter(list[Item])


class _Turn(BaseModel):
    version: Literal[2] = 2
    input: list[Item] = []
    """A reference stays one, so that no text has a second copy."""
    output: list[Json] = []

    @classmethod
    def read(cls, stored: StoredResponse) -> "_Turn":
        if stored.turn.startswith('{"version"'):
            return cls.model_validate_json(stored.turn)
        # Version 1 has the whole conversation, and the whole response. Or else it was deleted.
        record = from_json(stored.turn or '{"items": [], "response": {"output": []}}')
        return cls(input=record["items"], output=record["response"]["output"])


def new_stem() -> str:
    """What the ids of a response and of its items share."""
    return secrets.token_hex(16)


class ResponseStore:
    """For one request."""

    def __init__(self, service: Service, tenant: str) -> None:
        self._service, self._tenant = service, tenant
        self._storage = service.catalog.storage
        self._previous = ""
        self._input: list[Item] = []
        self._read: dict[str, _Turn] = {}
        """By response id, earliest first."""
        self.characters = 0
        """Of all that it has read."""
        self.deleted: list[str] = []
        """The responses that the conversation goes on without."""

    async def conversation(self, body: ResponsesBody) -> list[Item]:
        """The earlier turns and the request's own, with references looked up."""
        items: list[Item] = []
        if id := body.previous_response_id:
            stored = await self._find(id, "previous_response_id", earlier=True)
            if lost := stored[-1].previous:
                raise _missing(lost, "previous_response_id")
            self._previous = stored[0].id
            for turn in await self._parse(stored[::-1]):
                items += await self._resolved(turn.input, "previous_response_id")
                items += _ITEMS.validate_python(turn.output)
        if isinstance(body.input, str):
            self._input = [MessageItem(role="user", content=body.input)] if body.input else []
        else:
            self._input = list(body.input)
        items += await self._resolved(self._input, "input")
        if len(items) > limits.MAX_MESSAGES:
            raise ApiError(f"a conversation may have {limits.MAX_MESSAGES} items", param="input")
        return items

    async def response(self, id: str) -> Json:
        [stored] = await self._find(id, None)
        if stored.id != id:
            raise _missing(id, None)
        [turn] = await self._parse([stored])
        envelope: Json = (
            from_json(stored.envelope) if stored.envelope else from_json(stored.turn)["response"]
        )
        return envelope | {"output": turn.output}

    async def keep(self, items: Sequence[Item], response: Json, size: int) -> bool:
        """Whether it was kept. The answer is still worth sending if it wasn't."""

        def encode() -> StoredResponse:
            turn = to_json({"version": 2, "input": self._input, "output": response["output"]})
            envelope = to_json(response | {"output": []})
            return StoredResponse(response["id"], self._previous, turn.decode(), envelope.decode())

        options, stored = self._service.options, await self._service.compute(size, encode)
        budget, needs = options.response_store_bytes, [*reversed(self._read)]
        if self.characters + sum(map(len, stored)) > budget:
            return False
        try:
            async with asyncio.timeout(_KEEPING_SECONDS):
                ttl = options.response_ttl
                return await self._storage.keep(self._tenant, stored, needs, ttl, budget)
        except (UnavailableError, TimeoutError) as error:
            logger.warning("a response can't be kept: %s", str(error) or "the registry is slow")
            return False

    async def forget(self, id: str) -> None:
        await self.response(id)
        await self._service.catalog.delete_response(self._tenant, id)

    async def _resolved(self, items: Sequence[Item], param: str) -> list[Item]:
        """An earlier turn's reference to a deleted response is left out."""
        resolved: list[Item] = []
        for item in items:
            if not isinstance(item, Reference):
                resolved.append(item)
                continue
            if (id := _response_id(item.id)) not in self._read:
                if not (stored := await self._storage.find(self._tenant, id)):
                    raise _missing(item.id, param)
                await self._parse(stored)
            found = [each for each in self._read[id].output if each["id"] == item.id]
            if not found and param == "input":
                raise _missing(item.id, param)
            resolved += _ITEMS.validate_python(found)
        return resolved

    async def _find(
        self, id: str, param: str | None, earlier: bool = False
    ) -> list[StoredResponse]:
        stored = await self._storage.find(self._tenant, _response_id(id), earlier)
        if not stored or not stored[0].turn:
            raise _missing(id, param)
        return stored

    async def _parse(self, stored: Sequence[StoredResponse]) -> list[_Turn]:
        size = sum(len(each.turn) for each in stored)
        turns = await self._service.compute(size, partial(list[_Turn], map(_Turn.read, stored)))
        self.characters += size
        self.deleted += [each.id for each in stored if not each.turn]
        self._read |= {each.id: turn for each, turn in zip(stored, turns, strict=True)}
        return turns


def _response_id(id: str) -> str:
    """Of a response or of one of its items."""
    return f"resp_{known[1] if (known := _ID.fullmatch(id)) else ''}"


def _missing(id: str, param: str | None) -> ApiError:
    message = f"{quote(id)} isn't kept: it expired, was deleted, or had `store: false`"
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(message, 404, param=param, code=code)
