"""A tenant's kept responses. Each holds its whole conversation, so none needs an older one."""

import asyncio
import logging
import re
import secrets
from collections.abc import Sequence
from functools import partial

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.responses.protocol import Item, MessageItem, Reference, ResponsesBody
from affix.cluster.api.service import Service
from affix.cluster.backend import UnavailableError

logger = logging.getLogger(__name__)

# An answer that is ready waits no longer for a registry that hangs.
_KEEPING_SECONDS = 5
# An item's id has its response's in it.
_ID = re.compile(r"[a-z]+_([0-9a-f]{32})\d*")
_ITEMS = TypeAdapter(list[Item])


class _Record(BaseModel):
    items: list[Item]
    """What the response answered."""
    response: Json


def new_stem() -> str:
    """What the ids of a response and of its items share."""
    return secrets.token_hex(16)


class ResponseStore:
    def __init__(self, service: Service, tenant: str) -> None:
        self._service, self._tenant = service, tenant
        self._kept = service.catalog.responses
        self.characters = 0
        """Of all that it has read."""

    async def conversation(self, body: ResponsesBody) -> list[Item]:
        """The earlier turns and the request's own, with references looked up."""
        items: list[Item] = []
        if body.previous_response_id:
            record = await self._find(body.previous_response_id, "previous_response_id")
            items = record.items + _ITEMS.validate_python(record.response["output"])
        if isinstance(body.input, str):
            return [*items, MessageItem(role="user", content=body.input)] if body.input else items
        outputs: dict[str, Json] = {}
        for item in body.input:
            if isinstance(item, Reference):
                if item.id not in outputs:
                    response = (await self._find(item.id, "input")).response
                    outputs |= {each["id"]: each for each in response["output"]}
                if item.id not in outputs:
                    raise _missing(item.id, "input")
                [item] = _ITEMS.validate_python([outputs[item.id]])
            items.append(item)
        if len(items) > limits.MAX_MESSAGES:
            raise ApiError(f"a conversation may have {limits.MAX_MESSAGES} items", param="input")
        return items

    async def response(self, id: str) -> Json:
        response = (await self._find(id, None)).response
        if response["id"] != id:
            raise _missing(id, None)
        return response

    async def keep(self, items: Sequence[Item], response: Json, size: int) -> bool:
        """Whether it was kept. The answer is still worth sending if it wasn't."""
        options = self._service.options
        record = await self._service.compute(
            size, partial(to_json, {"items": items, "response": response})
        )
        if len(record) > (budget := options.response_store_bytes):
            return False
        try:
            async with asyncio.timeout(_KEEPING_SECONDS):
                await self._kept.keep(
                    self._tenant, response["id"], record.decode(), options.response_ttl, budget
                )
        except (UnavailableError, TimeoutError) as error:
            logger.warning("a response can't be kept: %s", str(error) or "the registry is slow")
            return False
        return True

    async def forget(self, id: str) -> None:
        await self.response(id)
        await self._kept.forget(self._tenant, id)

    async def _find(self, id: str, param: str | None) -> _Record:
        """The response with that id, or with an item that has it."""
        known = _ID.fullmatch(id)
        if not known or not (text := await self._kept.find(self._tenant, f"resp_{known[1]}")):
            raise _missing(id, param)
        self.characters += len(text)
        return await self._service.compute(len(text), partial(_Record.model_validate_json, text))


def _missing(id: str, param: str | None) -> ApiError:
    message = f"{quote(id)} isn't kept: it may have expired, or been sent with `store: false`"
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(message, 404, param=param, code=code)
