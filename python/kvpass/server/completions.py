"""One request for completions, from its body to the end of its response."""

import asyncio
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from kvpass.errors import KVPassError
from kvpass.runtime.text.transcript import Token
from kvpass.server.batcher import Batcher, Job, Update
from kvpass.server.bodies import ChatBody, CompletionBody, in_fields
from kvpass.server.choices import Choice
from kvpass.server.errors import ApiError, api_error, json_bytes
from kvpass.server.metrics import Metrics
from kvpass.server.served import Order

MAX_BODY_BYTES, MAX_BODY_SECONDS = 2**24, 60
_SMALL_BODY_BYTES, _MAX_HELD_BYTES = 2**16, 2**30  # beyond that much of each, all bodies together
_HUNG_UP = 499  # as nginx logs it


class Places:
    """Counts the answers that run or wait, and the bytes of large bodies, in the event loop."""

    def __init__(self, most: int) -> None:
        self.most, self.taken, self._bytes = most, 0, 0

    def take(self, count: int) -> None:
        if self.taken + count > self.most:
            raise ApiError(429, "the server's queue is full; try again later", "queue_full")
        self.taken += count

    def free(self, count: int) -> None:
        self.taken -= count

    def hold_bytes(self, count: int, until: ExitStack) -> None:
        if self._bytes + count > _MAX_HELD_BYTES:
            raise ApiError(429, "the server holds too many large requests; try again later", "queue_full")
        self._bytes += count
        until.callback(self._free_bytes, count)

    def _free_bytes(self, count: int) -> None:
        self._bytes -= count


async def _read_body(request: Request, places: Places, until: ExitStack) -> bytes:
    too_large = ApiError(413, f"a request may have at most {MAX_BODY_BYTES:,} bytes", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, allowed = bytearray(), _SMALL_BODY_BYTES
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
                while len(body) > allowed:
                    places.hold_bytes(_SMALL_BODY_BYTES, until)
                    allowed += _SMALL_BODY_BYTES
    except TimeoutError as error:
        raise ApiError(408, f"the request did not arrive within {MAX_BODY_SECONDS} s") from error
    return bytes(body)


async def _unless_hung_up(work: Coroutine[Any, Any, int], receive: Receive) -> int:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else _HUNG_UP
    finally:
        working.cancel()
        watching.cancel()


def _event(value: Any) -> bytes:
    return b"data: " + json_bytes(value) + b"\n\n"


class _Reply:
    def __init__(self, order: Order, choices: list[Choice], job: Job, name: str, metrics: Metrics) -> None:
        self._body, self._choices, self._job, self._metrics = order.body, choices, job, metrics
        self._is_chat, self._tokens = isinstance(order.body, ChatBody), 0
        kind = "chat.completion" + ".chunk" * order.body.stream if self._is_chat else "text_completion"
        own_id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": own_id, "object": kind, "created": int(time.time()), "model": name}
        self.status = 200  # which an error changes, even if the stream has begun

    async def whole(self) -> Response:
        tokens: list[list[Token]] = [[] for _ in self._choices]
        async for updates in self._updates():
            for update in updates:
                tokens[update.number] += update.tokens

        def render() -> bytes:
            choices = [self._choice(Update(number, each, True)) for number, each in enumerate(tokens)]
            return json_bytes(self._head | {"choices": choices, "usage": self._usage()})

        return Response(await asyncio.to_thread(render), media_type="application/json")

    async def events(self) -> AsyncIterator[bytes]:
        has_usage = self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if has_usage else {})
        has_echo = isinstance(self._body, CompletionBody) and self._body.echo  # which is long to render

        def render(updates: list[Update]) -> bytes:
            return b"".join(_event(head | {"choices": [self._choice(each)]}) for each in updates)

        try:
            async for updates in self._updates():
                yield await asyncio.to_thread(render, updates) if has_echo else render(updates)
            usage = self._usage()
            if has_usage:
                yield _event(head | {"choices": [], "usage": usage})
        except Exception as error:
            failure = api_error(error)
            self.status = failure.status
            yield _event(failure.body)
        yield b"data: [DONE]\n\n"

    async def _updates(self) -> AsyncIterator[list[Update]]:
        left = len(self._choices)
        while left:
            if isinstance(news := await self._job.updates.get(), ApiError):
                raise news
            left -= sum(each.is_over for each in news)
            self._tokens += sum(len(each.tokens) for each in news)
            yield news
            if not self._job.updates.empty():  # a backlog would keep the loop from others, and from a hang-up
                await asyncio.sleep(0)

    def _choice(self, update: Update) -> dict[str, Any]:
        rendered = self._choices[update.number].render(update.tokens, update.is_over, self._body.stream)
        return {"index": update.number} | rendered

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        firsts = self._job.answers[:: self._body.n]
        prompt, cached = (
            sum(len(each.prompt_ids) for each in firsts),
            sum(each.cached_tokens for each in firsts),
        )
        self._metrics.prompt_tokens.inc(prompt)
        self._metrics.cached_tokens.inc(cached)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class Completions:
    """An ASGI endpoint. `read` makes an order of a body."""

    def __init__(
        self, read: Callable[[bytes], Order], name: str, batcher: Batcher, places: Places, metrics: Metrics
    ) -> None:
        self._read, self._name, self._batcher, self._places, self._metrics = (
            read,
            name,
            batcher,
            places,
            metrics,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with ExitStack() as stack:
                data = await _read_body(Request(scope, receive), self._places, stack)
                status = await _unless_hung_up(self._answer(data, scope, receive, send), receive)
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            if isinstance(error, KVPassError):
                error.args = (in_fields(str(error)),)
            failure = api_error(error)
            status = failure.status
            traceback.clear_frames(error.__traceback__)  # they are in a cycle, and hold the prompt
            await failure.response()(scope, receive, send)
        self._metrics.requests.labels(status).inc()

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> int:
        order, choices = await self._prepare(data)
        # A place is free once the answers are made, however slowly the client then reads them.
        job = Job([each.answer for each in choices], lambda: self._places.free(order.answers))
        self._batcher.submit(job)
        try:
            reply = _Reply(order, choices, job, self._name, self._metrics)
            if order.body.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                with suppress(OSError):  # the client has gone
                    await StreamingResponse(
                        reply.events(), 200, headers, "text/event-stream"
                    ).stream_response(send)
            else:
                await (await reply.whole())(scope, receive, send)
            return reply.status
        finally:
            job.cancel()

    async def _prepare(self, data: bytes) -> tuple[Order, list[Choice]]:
        """Takes a place for each answer. The work is in other threads, so that streams go on meanwhile."""
        places = self._places
        places.take(held := 1)
        try:
            order = await asyncio.to_thread(self._read, data)
            if order.answers > places.most:
                raise ApiError(400, f"this server's queue holds at most {places.most} answers", None, "n")
            places.take(order.answers - held)
            held = order.answers
            run = self._batcher.call if order.needs_device else asyncio.to_thread
            return order, await run(order.prepare)
        except BaseException:
            places.free(held)
            raise
