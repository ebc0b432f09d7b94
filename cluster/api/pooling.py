"""OpenAI's embeddings route, and Cohere's rerank route."""

import base64
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from affix.cluster.api import limits
from affix.cluster.api.bodies import Body, Json, Positive
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import service_of
from affix.cluster.routing.pooling import PoolingModel

router = APIRouter(tags=["retrieval"])

# A request's inputs go a few at a time, so that others' get turns.
_INPUTS_A_CALL = 16
# No real text has as many, so a longer one needn't be tokenized.
_CHARACTERS_A_TOKEN = 100


def _as_texts(given: object) -> object:
    first = given[0] if isinstance(given, list) and given else None
    if isinstance(first, int | list):
        raise ValueError(
            "send text, since token ids are another tokenizer's; "
            "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


def _as_text(given: object) -> object:
    return given["text"] if isinstance(given, dict) and given.keys() == {"text"} else given


_COUNT = Field(min_length=1, max_length=limits.MAX_POOLED_INPUTS, fail_fast=True)


class EmbeddingBody(Body):
    harmless = frozenset({"user"})

    model: str | None = None
    input: Annotated[list[str], _COUNT, BeforeValidator(_as_texts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None


class RerankBody(Body):
    harmless = frozenset({"priority", "user"})

    model: str | None = None
    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_as_text)]], _COUNT]
    top_n: Positive | None = None
    return_documents: bool = False
    max_tokens_per_doc: Positive | None = None


@router.post("/v1/embeddings", openapi_extra=json_body(EmbeddingBody))
async def create_embeddings(http: Request) -> Response:
    service = service_of(http)
    body, _ = await service.read(http, EmbeddingBody)
    model = _served(http, "embedding", body.model)
    vectors, tokens = await _compute(http, model, body.input, "input")
    if body.dimensions not in (None, size := vectors.shape[1]):
        message = f"{model.name} gives {size} dimensions: leave `dimensions` out"
        raise ApiError(message, param="dimensions")

    def written(vector: NDArray[np.float32]) -> object:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def answer() -> bytes:
        rows = enumerate(map(written, vectors))
        data = [{"object": "embedding", "index": n, "embedding": row} for n, row in rows]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return to_json({"object": "list", "model": model.name, "data": data, "usage": usage})

    return Response(await service.compute(vectors.size, answer), media_type="application/json")


@router.post("/v1/rerank", openapi_extra=json_body(RerankBody))
@router.post("/v2/rerank", openapi_extra=json_body(RerankBody))
async def rerank(http: Request) -> Json:
    body, _ = await service_of(http).read(http, RerankBody)
    model = _served(http, "rerank", body.model)
    pairs = [(body.query, document) for document in body.documents]
    logits, tokens = await _compute(http, model, pairs, "documents", body.max_tokens_per_doc)
    scores = np.exp(-np.logaddexp(0, -logits.astype(float)))
    results = [
        {"index": n, "relevance_score": scores[n]}
        | ({"document": {"text": body.documents[n]}} if body.return_documents else {})
        for n in np.argsort(-logits, stable=True)[: body.top_n].tolist()
    ]
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": model.name,
        "results": results,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }


def _served(http: Request, task: str, asked: str | None) -> PoolingModel:
    model = service_of(http).options.pooling.get(task)
    if model and asked in (None, "", model.name):
        return model
    message = f"this server has no {task} model: start it with --{task}-model"
    if model:
        message = f"the {task} model here is {model.name!r}: set `model` to that, not"
        message += f" {quote(asked or '')}"
    raise ApiError(message, 404, param="model", code="model_not_found")


async def _compute(
    http: Request, model: PoolingModel, inputs: Sequence[Any], field: str, most: int | None = None
) -> tuple[NDArray[np.float32], int]:
    """With the tokens in all. Nothing is computed unless every input fits."""
    context, most = context_of(http), min(most or model.max_tokens, model.max_tokens)

    def check(sizes: Sequence[int], limit: int, unit: str) -> None:
        for index, size in enumerate(sizes):
            if size > limit:
                place, pair = f"{field}[{index}]", " with the query" * (field == "documents")
                message = f"{place} has {size:,} {unit}{pair}, and the limit is {most} tokens"
                message += ": split it, as with a smaller chunk_size"
                raise ApiError(message, param=place, code="context_length_exceeded")

    async def in_turns(method: str) -> NDArray[Any]:
        parts = []
        for start in range(0, len(inputs), _INPUTS_A_CALL):
            if await http.is_disconnected():
                raise ClientDisconnect
            parts.append(await model.call(method, inputs[start : start + _INPUTS_A_CALL]))
        return np.concatenate(parts)

    characters = [len(each) if isinstance(each, str) else sum(map(len, each)) for each in inputs]
    check(characters, _CHARACTERS_A_TOKEN * most, "characters")
    with model.admitted(context.tenant):
        check(lengths := (await in_turns("lengths")).tolist(), most, "tokens")
        results = await in_turns("compute")
    context.facts |= {"inputs": len(inputs), "prompt_tokens": sum(lengths)}
    service_of(http).metrics.count_pooled(model.name, sum(lengths))
    return results, sum(lengths)
