"""Reading a request's body, and parsing it into a JSON object that is safe to walk."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from mlxglm.chat.arguments import strict_json
from mlxglm.errors import BusyError, RequestError
from mlxglm.server.api_request import Json

MAX_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_SEPARATORS = 2_000_000  # Checked before parsing, since a parsed value can take thirty times its bytes.
MAX_VALUES = 200_000  # Bounds the time that checking the fields takes.
SMALL_BYTES = 256 << 10
MAX_WAITING = 128  # larger bodies, for their turn
UPLOAD_SECONDS = 60  # for the start of a body, and again for the rest once its turn has come
STALL_SECONDS = 5  # without a byte, while others wait for the turn


class BodyReader:
    """Bounds the memory that bodies take: large ones are read and used one at a time, and the rest wait unread."""

    def __init__(self) -> None:
        self._turn, self._waiting = asyncio.Lock(), 0

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytes]:
        if (request.content_length or 0) > MAX_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BYTES, request.content_length or 0)
        start = await _read_past(request, SMALL_BYTES, b"")
        if len(start) <= SMALL_BYTES:
            yield start
            return
        if self._waiting >= MAX_WAITING:
            raise BusyError(f"{MAX_WAITING} large requests are already being received. Try again later.")
        self._waiting += 1
        try:
            async with self._turn:
                if len(body := await _read_past(request, MAX_BYTES, start)) > MAX_BYTES:
                    raise web.HTTPRequestEntityTooLarge(MAX_BYTES, len(body))
                yield body
        finally:
            self._waiting -= 1


async def _read_past(request: web.Request, nbytes: int, start: bytes) -> bytes:
    """Extends `start` to the end of the body, or until it has more than `nbytes`."""
    chunks, total = [start], len(start)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            while total <= nbytes and (chunk := await _next_chunk(request, STALL_SECONDS if start else None)):
                chunks.append(chunk)
                total += len(chunk)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="The body arrived too slowly. Send the request again.") from None
    except web.RequestPayloadError:
        raise RequestError("The body does not match its Content-Encoding or Transfer-Encoding.") from None
    return b"".join(chunks)


async def _next_chunk(request: web.Request, seconds: float | None) -> bytes:
    async with asyncio.timeout(seconds):
        return await request.content.read(SMALL_BYTES)


def parse_body(raw: bytes) -> Json:
    if sum(map(raw.count, (b",", b"[", b"{"))) > MAX_SEPARATORS:
        raise RequestError(f"The body has more than {MAX_SEPARATORS:,} commas and opening brackets. Send less.")
    too_deep = RequestError(f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        body = strict_json(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")

    # A completion's prompt may be a whole context of token ids, and nothing nested in it is ever read.
    level: list[Any] = [{**body, "prompt": None}]
    values = 0
    for _ in range(MAX_DEPTH):
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise RequestError(f"The body has more than {MAX_VALUES:,} values. Send fewer messages, parts or tools.")
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return body
