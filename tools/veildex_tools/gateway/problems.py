"""Every error as a status code and one shape of JSON. None repeats the request's body."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from veildex import errors
from veildex_tools.gateway.shapes import Problem

_FAULTS_SHOWN_MAX = 3
_NAME_SHOWN_MAX = 64
# The nearest of an error's classes decides.
_STATUSES: Mapping[type, HTTPStatus] = {
    errors.AuthenticationError: HTTPStatus.UNAUTHORIZED,
    errors.PermissionDeniedError: HTTPStatus.FORBIDDEN,
    errors.NotFoundError: HTTPStatus.NOT_FOUND,
    errors.AlreadyExistsError: HTTPStatus.CONFLICT,
    errors.StateError: HTTPStatus.CONFLICT,
    errors.InvalidInputError: HTTPStatus.UNPROCESSABLE_ENTITY,
    errors.RateLimitError: HTTPStatus.TOO_MANY_REQUESTS,
    errors.OverloadedError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.DeadlineError: HTTPStatus.GATEWAY_TIMEOUT,
    errors.DiskFullError: HTTPStatus.INSUFFICIENT_STORAGE,
    errors.VeildexError: HTTPStatus.BAD_GATEWAY,
}
_HEADERS: Mapping[int, Mapping[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
# For faults of HTTP itself, which have no class in veildex. Python's own names differ between its releases.
_KINDS = {
    400: "BadRequestError",
    403: "PermissionDeniedError",
    404: "NoSuchRouteError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    413: "LimitError",
    415: "MediaTypeError",
    500: "InternalError",
}


def _response(status: int, problem: Problem, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse(problem.model_dump(), status, headers or _HEADERS.get(status))


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return _response(status, Problem(error=_KINDS[status], message=message), headers)


def invalid(faults: Sequence[Mapping[str, Any]]) -> errors.InvalidInputError:
    """From pydantic's faults, without the input that they quote."""

    def described(fault: Mapping[str, Any]) -> str:
        place = ".".join(map(str, fault["loc"])) or "body"
        return f"{place[:_NAME_SHOWN_MAX]!a}: {fault['msg']}"

    return errors.InvalidInputError("; ".join(map(described, faults[:_FAULTS_SHOWN_MAX])))


async def _on_veildex_error(request: Request, error: errors.VeildexError) -> JSONResponse:
    status = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    cause = error.cause if isinstance(error, errors.PhotographError) else None
    if cause == "too_large":
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    return _response(status, Problem(error=type(error).__name__, message=str(error), cause=cause))


async def _on_invalid_request(request: Request, error: RequestValidationError) -> JSONResponse:
    return await _on_veildex_error(request, invalid(error.errors()))


async def _on_http_error(request: Request, error: HTTPException) -> JSONResponse:
    return refusal(error.status_code, error.detail, error.headers)


HANDLERS: dict[Any, Any] = {
    errors.VeildexError: _on_veildex_error,
    RequestValidationError: _on_invalid_request,
    HTTPException: _on_http_error,
}
