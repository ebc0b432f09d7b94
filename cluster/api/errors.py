"""Every failure as a status and an error object in OpenAI's shape or Anthropic's."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from affix.cluster.catalog.collections import DocumentsError
from affix.cluster.catalog.rows import NotFoundError
from affix.cluster.catalog.write_options import PreconditionError
from affix.cluster.routing.interface import OverloadedError, UnavailableError
from affix.engine.errors import ContextLengthError, RequestError
from affix.pml import PMLError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_RETRY_SOON = {"Retry-After": "1"}
_RETRY_LATER = {"Retry-After": "5"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        error = {"message": message, "type": kind, "param": param, "code": code}
        self.body = {"error": error | dict(details or {})}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        # Clients go by these words to shorten a conversation.
        opening = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{opening}{self}"}}

    def response(self, path: str = "") -> JSONResponse:
        """In the shape that callers of that path know."""
        body = self.anthropic_body if f"{path}/".startswith("/v1/messages/") else self.body
        return JSONResponse(body, self.status, self.headers)


def describe(error: Exception) -> ApiError:
    """What the caller is told. Status 500 means that the error is a fault of ours."""
    match error:
        case ApiError():
            return error
        case PMLError():
            place = {"line": error.line, "column": error.column}
            return ApiError(str(error), code="invalid_pml", details=place)
        case ContextLengthError():
            # Clients go by this code to shorten a conversation and try again.
            return ApiError(str(error), code="context_length_exceeded")
        case DocumentsError():
            refused = {"documents": dict(error.reasons)}
            return ApiError(
                str(error), param="documents", code="invalid_documents", details=refused
            )
        case RequestError():
            return ApiError(str(error))
        case NotFoundError():
            return ApiError(str(error), 404, code="not_found")
        case PreconditionError():
            return ApiError(str(error), 412, code="precondition_failed")
        case OverloadedError():
            return ApiError(str(error), 429, code="overloaded", headers=_RETRY_SOON)
        case UnavailableError():
            return ApiError(str(error), 503, code="unavailable", headers=_RETRY_LATER)
    return ApiError("the server failed; its log has the cause under this request's id", 500)


def quote(text: str) -> str:
    """The caller's own text, short enough for a message."""
    return repr(text if len(text) <= 80 else text[:77] + "...")
