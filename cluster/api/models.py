"""The models that a request may name, and vLLM's routes that load and unload LoRA adapters."""

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import PlainTextResponse

from affix.cluster.api.bodies import Body, Json, Name
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import Service, service_of

router = APIRouter(tags=["models"])


class UnloadAdapterBody(Body):
    harmless = frozenset({"lora_int_id"})

    lora_name: Name = Field(min_length=1, description="What requests give as their `model`.")


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(
        max_length=1024,
        pattern=r"^[^\x00]+$",
        description="A folder that every node has, or a hub NAME or NAME@REVISION.",
    )
    load_inplace: bool = Field(False, description="Replaces an adapter of the same name.")


@router.get("/v1/models")
async def list_models(http: Request) -> Json:
    service = service_of(http)
    names = dict.fromkeys([service.options.model_name, *await service.catalog.adapters.all()])
    models = {name: describe_model(service, name) for name in names} | _pooling_models(service)
    return {"object": "list", "data": [*models.values()]}


@router.get("/v1/models/{model:path}")
async def get_model(http: Request, model: str) -> Json:
    service = service_of(http)
    if pooling := _pooling_models(service).get(model):
        return pooling
    await service.adapter_of(model)
    return describe_model(service, model)


@router.post(
    "/v1/load_lora_adapter",
    openapi_extra=json_body(LoadAdapterBody),
    response_class=PlainTextResponse,
)
async def load_adapter(http: Request) -> str:
    service = service_of(http)
    body, _ = await service.read(http, LoadAdapterBody)
    if body.lora_name in (service.options.model_name, *_pooling_models(service)):
        raise ApiError("an adapter can't have a served model's name", param="lora_name")
    await service.catalog.adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


@router.post(
    "/v1/unload_lora_adapter",
    openapi_extra=json_body(UnloadAdapterBody),
    response_class=PlainTextResponse,
)
async def unload_adapter(http: Request) -> str:
    service = service_of(http)
    body, _ = await service.read(http, UnloadAdapterBody)
    await service.catalog.adapters.unload(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def describe_model(service: Service, name: str = "") -> Json:
    base = service.options.model_name
    return {
        "id": name or base,
        "object": "model",
        "created": service.created,
        "owned_by": "affix",
        "parent": None if name in ("", base) else base,
        "max_model_len": service.backend.info.max_model_len,
        "diffusion": service.backend.info.diffusion,
        "tools": service.call_format is not None,
    }


def _pooling_models(service: Service) -> dict[str, Json]:
    common = {"object": "model", "created": service.created, "owned_by": "affix"}
    return {
        model.name: {"id": model.name, **common, "max_model_len": model.max_tokens, "task": task}
        for task, model in service.options.pooling.items()
    }
