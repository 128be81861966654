"""Errors in OpenAI's form."""

import json
import logging
import traceback
from typing import Any

from starlette.responses import Response

from kvpass.errors import KVPassError
from kvpass.installation import lacking
from kvpass.runtime.cache.cache import ContextFullError

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_bytes(value: Any) -> bytes:
    """In ASCII, as a client's or a model's text may have a lone surrogate."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return Response(json_bytes(self.body), self.status, _HEADERS.get(self.status), "application/json")


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, KVPassError):
        return ApiError(
            400, str(error), "context_length_exceeded" if isinstance(error, ContextFullError) else None
        )
    if isinstance(error, ModuleNotFoundError):
        return ApiError(501, f"on the server, {lacking(str(error.name))}")
    # Without its message, which may quote a prompt.
    log.error("unexpected %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(
        500, f"unexpected {type(error).__name__}; this is a fault in kvpass, and its log says where"
    )
