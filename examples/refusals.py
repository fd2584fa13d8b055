"""How the server says no: in OpenAI's format under /v1, and elsewhere in FastAPI's."""

from collections.abc import Mapping
from typing import Any

import console
from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from writing import TooLongError

import serrano_py as sr


def refusal(
    request: Request,
    status: int,
    reason: str,
    headers: Mapping[str, str] | None = None,
    **details: str | None,
) -> JSONResponse:
    reason = console.printable(reason)
    if not request.url.path.startswith("/v1/"):
        return JSONResponse({"detail": reason}, status, headers)
    status = 400 if status in (413, 422) else status
    return JSONResponse(openai_error(status, reason, **details), status, headers)


def openai_error(
    status: int, reason: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": reason, "type": kind, "param": param, "code": code}}


async def failure(request: Request, error: sr.SerranoError) -> JSONResponse:
    code = "context_length_exceeded" if isinstance(error, TooLongError) else None
    return refusal(request, 422 if isinstance(error, sr.InputError) else 500, str(error), code=code)


async def bad_body(request: Request, error: RequestValidationError) -> JSONResponse:
    """FastAPI's own answer repeats the input, and fails on one that JSON cannot hold (NaN)."""
    reasons = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    fields = [console.printable(x) for x in error.errors()[0]["loc"][1:] if isinstance(x, str)]
    return refusal(request, 422, "; ".join(reasons), param=fields[0] if fields else None)


async def bad_route(request: Request, error: HTTPException) -> JSONResponse:
    return refusal(request, error.status_code, error.detail, error.headers)


HANDLERS = {sr.SerranoError: failure, RequestValidationError: bad_body, HTTPException: bad_route}
