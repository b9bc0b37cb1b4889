"""Every failure as OpenAI's error body."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from engine.errors import RequestError

_KINDS = {
    401: ("authentication_error", "invalid_api_key"),
    404: ("invalid_request_error", "not_found"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000


def error_body(error: RequestError) -> dict[str, Any]:
    kind, code = _KINDS.get(
        error.status, ("server_error" if error.status >= 500 else "invalid_request_error", None)
    )
    code = "model_not_found" if error.status == 404 and error.param == "model" else error.code or code
    return {
        "error": {
            "message": error.message[:_LONGEST_MESSAGE],
            "type": kind,
            "param": error.param,
            "code": code,
        }
    }


def error_response(error: RequestError, headers: Any = None) -> JSONResponse:
    return JSONResponse(error_body(error), error.status, headers or _HEADERS.get(error.status))


def handle_errors(api: FastAPI) -> None:
    @api.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> JSONResponse:
        return error_response(error)

    @api.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> JSONResponse:
        return error_response(RequestError(str(error.detail), error.status_code), error.headers)

    @api.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        # Of a union's failures, the one that got furthest says the most.
        problem = max(error.errors()[:20], key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")))
        path = [str(part) for part in problem["loc"][1:] if not _names_a_type(str(part))]
        message, param = problem["msg"].removeprefix("Value error, "), ".".join(path) or None
        return error_response(RequestError(f"{param}: {message}" if param else message, param=param))

    @api.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> JSONResponse:
        return error_response(RequestError(f"The server failed with {type(error).__name__}.", 500))


def _names_a_type(part: str) -> bool:
    return "[" in part or part in ("str", "int", "constrained-str", "constrained-int")
