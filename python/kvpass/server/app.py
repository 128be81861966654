"""The routes."""

import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvpass.server.access import Access, AccessMiddleware
from kvpass.server.batcher import Batcher
from kvpass.server.completions import Completions, Places
from kvpass.server.errors import ApiError, api_error, json_bytes
from kvpass.server.metrics import Metrics
from kvpass.server.served import Served


def _json(value: Any) -> Response:
    return Response(json_bytes(value), media_type="application/json")


async def _on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return api_error(error).response()
    served = "/v1/chat/completions and /v1/completions by POST, and /v1/models, /health and /metrics by GET"
    response = ApiError(error.status_code, f"{error.detail}: the server has {served}").response()
    response.headers.update(error.headers or {})
    return response


def make_app(served: Served, access: Access, batcher: Batcher, places: Places, metrics: Metrics) -> Starlette:
    name, capacity = served.names[0], served.model.cache.capacity
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kvpass",
        "max_model_len": capacity,
    }

    async def models(request: Request) -> Response:
        return _json({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        served.check_name(request.path_params["name"])
        return _json(card)

    async def health(request: Request) -> Response:
        if not batcher.is_alive:
            raise ApiError(503, "the scheduler has stopped")
        return _json({"status": "ok"})

    async def measures(request: Request) -> Response:
        return Response(metrics.as_text(), media_type=CONTENT_TYPE_LATEST)

    def completions(path: str, read: Any) -> Route:
        return Route(path, Completions(read, name, batcher, places, metrics), methods=["POST"])

    routes = [
        completions("/v1/chat/completions", served.read_chat),
        completions("/v1/completions", served.read_completion),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", measures),
    ]
    # Outermost, as a browser's preflight has no key.
    cors = Middleware(
        CORSMiddleware, allow_origins=list(access.origins), allow_methods=["GET", "POST"], allow_headers=["*"]
    )
    middleware = [*([cors] if access.origins else []), Middleware(AccessMiddleware, access=access)]
    app = Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers={HTTPException: _on_error, ApiError: _on_error},
    )
    app.router.redirect_slashes = False
    return app
