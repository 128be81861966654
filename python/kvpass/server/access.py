"""Who may use the server: the holder of its key, and no web page that was not allowed."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvpass.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Collection[str] = ()  # of the web pages that may call it; "*" is all
    # By which it may be called, besides addresses. None is any.
    host_names: Collection[str] | None = ("localhost",)


def _host_name(header: str) -> str | None:
    """None for an address."""
    name = re.sub(r":\d*$", "", header).strip("[]").lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name
    return None


class AccessMiddleware:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        """CORS would only hide the answer from a page. And a page can point its own name at this host."""
        access, host, origin = self._access, headers.get("host", "localhost"), headers.get("origin")
        name = _host_name(host)
        if name is not None and access.host_names is not None and name not in access.host_names:
            return ApiError(403, "call the server by its address or as localhost, or start it with --api-key")
        is_own = origin == f"http://{host}" and name in (None, "localhost")
        if origin is not None and not is_own and not {origin, "*"} & set(access.origins):
            return ApiError(403, "web pages of this origin may not use the server; see --allow-origin")
        if access.api_key is None or path == "/health":
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), access.api_key.encode()):
            return None
        return ApiError(401, "give the server's key, as Authorization: Bearer KEY", "invalid_api_key")
