"""Puts the routes together."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from affix.cluster.api import collections, console, declarations, models, monitoring, pooling
from affix.cluster.api.auth import Access
from affix.cluster.api.bodies import invalid_field
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.messages import routes as messages
from affix.cluster.api.middleware import AuthMiddleware, Tracer, route_path
from affix.cluster.api.openai import chat, completions
from affix.cluster.api.openapi import ERROR_RESPONSES, document
from affix.cluster.api.responses import routes as responses
from affix.cluster.api.service import ApiOptions, Service
from affix.cluster.catalog.catalog import Catalog
from affix.cluster.routing.interface import Backend
from affix.engine.text.builder import PromptBuilder


def create_app(
    backend: Backend,
    prompts: PromptBuilder,
    catalog: Catalog,
    options: ApiOptions,
    tracer: Tracer | None = None,
) -> FastAPI:
    """The whole HTTP API. It needs no lifespan, and closes nothing that it is given."""
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title="Affix", version=version("affix-serve"), docs_url=None, redoc_url=None)
    service = app.state.service = Service(backend, prompts, catalog, options)
    admin = declarations, collections, models, monitoring, console
    for routes in (chat, completions, responses, pooling, *admin):
        app.include_router(routes.router, responses=ERROR_RESPONSES)
    app.include_router(messages.router)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_exception_handler(RequestValidationError, _bad_parameter)
    access = Access(options)
    app.add_middleware(AuthMiddleware, access, options.max_body_bytes, service.metrics, tracer)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", "etag"],
        )
    app.openapi = cache(lambda: document(app))  # type: ignore[method-assign]
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {quote(request.scope['path'])}"
    return ApiError(message, error.status_code, headers=error.headers).response(
        route_path(request.scope)
    )


async def _bad_parameter(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    return invalid_field(error.errors()[0]).response()
