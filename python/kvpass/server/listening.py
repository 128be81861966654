"""The socket, and the server's life on it."""

import asyncio
import ipaddress
import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from kvpass.errors import KVPassError
from kvpass.server.access import Access
from kvpass.server.app import make_app
from kvpass.server.batcher import Batcher
from kvpass.server.completions import Places
from kvpass.server.metrics import Metrics
from kvpass.server.served import Served

log = logging.getLogger(__name__)

_MAX_STALLED_MILLISECONDS = 120_000  # then a client that reads nothing is dropped
_THREADS = 4  # that encode prompts; malloc keeps each one's peak of memory
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep one, or a request could meet a connection that is closing
_LAST_READ_SECONDS = 10  # for clients to take the answers that were made before a shutdown


def bind(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """It does not listen yet, so clients are turned away until the model is loaded."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise KVPassError(f"--host {host!r:.80} is no address that this machine knows") from error
    family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4, if the name has both
    if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
        raise KVPassError(
            f"other machines can reach {address[0]}, so give --api-key, or waive it with --no-api-key"
        )
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _MAX_STALLED_MILLISECONDS)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise KVPassError(f"cannot listen on {address[0]} at --port {port}: {error.strerror}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class Server:
    def __init__(self, served: Served, access: Access, max_queue: int) -> None:
        metrics, self._places = Metrics(), Places(served.model.cache.slots + max_queue)
        self._batcher = Batcher(served.model, metrics)
        app = make_app(served, access, self._batcher, self._places, metrics)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="error",
            access_log=False,  # a query string may hold anything
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by connection and its last request

    def run(self, listener: socket.socket) -> None:
        """Until `stop`, SIGTERM or Ctrl-C. It then takes no more requests, and finishes those that it has."""

        def is_news(record: logging.LogRecord) -> bool:
            return not self._uvicorn.force_exit  # or each answer that is cut off gets a traceback

        logging.getLogger("uvicorn.error").addFilter(is_news)
        try:
            asyncio.run(self._serve(listener))
        finally:
            logging.getLogger("uvicorn.error").removeFilter(is_news)
            self._batcher.stop()

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def _close_idle(self) -> None:
        """uvicorn would wait for ever for a first request, or for the rest of one's headers."""
        now = time.monotonic()
        connections: set[Any] = self._uvicorn.server_state.connections  # all of HTTP/1.1
        idle = [(each, each.cycle) for each in connections if not each.cycle or each.cycle.response_complete]
        self._idle_since = {each: self._idle_since.get(each, now) for each in idle}
        for (connection, _), since in self._idle_since.items():
            if now > since + _KEEP_ALIVE_SECONDS:
                connection.transport.close()  # after it has sent what it holds

    async def _serve(self, listener: socket.socket) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        serving, busy_at, has_said = (
            asyncio.create_task(self._uvicorn.serve([listener])),
            time.monotonic(),
            False,
        )
        while not (await asyncio.wait([serving], timeout=0.5))[0] and self._batcher.is_alive:
            self._close_idle()
            if self._places.taken or not self._uvicorn.should_exit:
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + _LAST_READ_SECONDS:
                self._uvicorn.force_exit = True
            if self._uvicorn.should_exit and self._places.taken and not has_said:
                log.info("finishing %d answers; Ctrl-C ends them now", self._places.taken)
                has_said = True
        if not serving.done():
            raise RuntimeError("the scheduler's thread has ended")
        serving.result()
