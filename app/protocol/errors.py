"""Turns failures into HTTP error responses, in Anthropic's format for /v1/messages and OpenAI's elsewhere."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from engine.errors import TOO_LONG, RequestError

_KINDS = {
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", "origin_not_allowed"),
    404: ("invalid_request_error", "not_found"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
PROMPT_TOO_LONG = "prompt is too long"  # Anthropic's agents compact their history on these words.
_LENGTH_REMEDY = "Send less, or set a larger max_model_len if the model and the memory allow it."
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000
_LONGEST_NAME = 100
# pydantic names the member of a union in an error's location, although the body has no such key.
_UNION_MEMBERS = ("str", "int", "constrained-str", "constrained-int", "NamedTool", "ToolEntry")


def error_body(error: RequestError) -> dict[str, Any]:
    kind, code = _KINDS.get(
        error.status, ("server_error" if error.status >= 500 else "invalid_request_error", None)
    )
    code = "model_not_found" if error.status == 404 and error.param == "model" else error.code or code
    message = error.message[:_LONGEST_MESSAGE]
    return {"error": {"message": message, "type": kind, "param": error.param, "code": code}}


def anthropic_error_body(error: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_KINDS.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message[:_LONGEST_MESSAGE]
    if error.code == TOO_LONG and not message.startswith(PROMPT_TOO_LONG):
        message = f"{PROMPT_TOO_LONG}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def route_of(scope: Scope) -> str:
    return str(scope.get("path", "").removeprefix(scope.get("root_path", "")))


def error_response(error: RequestError, scope: Scope, headers: Any = None) -> JSONResponse:
    body = anthropic_error_body if route_of(scope).startswith("/v1/messages") else error_body
    return JSONResponse(body(error), error.status, headers or _HEADERS.get(error.status))


def invalid_field(problems: Sequence[Mapping[str, Any]], skipped: int = 0) -> RequestError:
    """Makes one error from pydantic's errors. The first `skipped` parts of each location are dropped."""
    # Of the errors from a union's members, the one with the deepest location is the most informative.
    problem = max(
        problems[:20],
        key=lambda e: (len(e["loc"]), e["type"] == "value_error", not e["type"].endswith("_type")),
    )
    path = [str(part)[:_LONGEST_NAME] for part in problem["loc"][skipped:] if not _names_a_type(str(part))]
    message, param = problem["msg"].removeprefix("Value error, "), ".".join(path) or None
    if problem["type"] == "model_type":  # pydantic's message ends with the name of our class.
        message = "Input should be a valid dictionary"
    return RequestError(f"{param}: {message}" if param else message, param=param)


def handle_errors(api: FastAPI, length_reason: str | None) -> None:
    """Installs the exception handlers. `length_reason` says why the context was shortened, if it was."""

    @api.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> JSONResponse:
        if error.code == TOO_LONG:
            message = f"{error.message} {length_reason or _LENGTH_REMEDY}"
            error = RequestError(message, error.status, error.param, error.code)
        return error_response(error, request.scope)

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        failure = RequestError(str(error.detail), error.status_code)
        return error_response(failure, request.scope, error.headers)

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(invalid_field(error.errors(), skipped=1), request.scope)

    @api.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> JSONResponse:
        failure = RequestError(f"The server failed with {type(error).__name__}.", 500)
        return error_response(failure, request.scope)


def _names_a_type(part: str) -> bool:
    return "[" in part or part in _UNION_MEMBERS
