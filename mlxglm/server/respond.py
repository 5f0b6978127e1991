"""Sends a generation to the client, whole or as server-sent events, and keeps the connection alive meanwhile."""

import asyncio
import json
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict

from aiohttp import web

from mlxglm.engine.events import Progress
from mlxglm.server.apis.errors import error_body
from mlxglm.server.apis.exchange import Exchange
from mlxglm.server.choice import Delta
from mlxglm.server.failure import Failure, explain
from mlxglm.server.generation import Generation
from mlxglm.server.task import Json

KEEP_ALIVE_SECONDS = 10.0
LATE_FAILURE = web.ResponseKey("late_failure", Failure)  # one that came after the status had been sent


async def send_stream(request: web.Request, exchange: Exchange, generation: Generation) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    await response.write(_frames(exchange.start()))
    clock = asyncio.get_running_loop().time
    deadline = clock() + KEEP_ALIVE_SECONDS
    try:
        while not generation.done:
            event = await generation.next(deadline)
            if isinstance(event, Progress):
                await response.write(_comment(event))
            elif isinstance(event, Delta) and (frames := _frames(exchange.add(event))):
                await response.write(frames)
                deadline = clock() + KEEP_ALIVE_SECONDS
            if clock() >= deadline:
                # Some clients time the gaps between events, to which a comment makes no difference.
                await response.write(_comment(generation.progress) + _frames(exchange.keep_alive()))
                deadline = clock() + KEEP_ALIVE_SECONDS
        last_frames = _frames(exchange.end(generation.usage))
    except ConnectionError:
        raise
    except Exception as error:
        response[LATE_FAILURE] = explain(error)
        last_frames = _frames(exchange.fail(response[LATE_FAILURE]))
    await response.write_eof(last_frames)
    return response


async def send_whole(request: web.Request, exchange: Exchange, generation: Generation) -> web.StreamResponse:
    """A slow reply is preceded by line feeds, which JSON allows, so that no client's read timeout wastes the work."""
    response = web.StreamResponse(headers={"Content-Type": "application/json", "X-Accel-Buffering": "no"})
    clock = asyncio.get_running_loop().time
    deadline = clock() + KEEP_ALIVE_SECONDS
    deque(exchange.start(), maxlen=0)
    try:
        while not generation.done:
            if isinstance(event := await generation.next(deadline), Delta):
                deque(exchange.add(event), maxlen=0)
            if clock() >= deadline:
                await response.prepare(request)
                await response.write(b"\n")
                deadline = clock() + KEEP_ALIVE_SECONDS
        text = json.dumps(exchange.whole(generation.usage))
    except Exception as error:
        if not response.prepared or isinstance(error, ConnectionError):
            raise
        # The status said 200. Breaking the body off is the one way left to make a client see the failure and retry.
        response[LATE_FAILURE] = explain(error)
        await response.write(json.dumps(error_body(request.path, response[LATE_FAILURE])).encode())
        if request.transport is not None:
            request.transport.close()
        return response
    if not response.prepared:
        return web.json_response(text=text)
    await response.write_eof(text.encode())
    return response


def _frames(events: Iterable[Json | str]) -> bytes:
    return "".join(map(_frame, events)).encode()


def _frame(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _comment(progress: Progress | None) -> bytes:
    return (f": progress {json.dumps(asdict(progress))}\n\n" if progress else ": keep-alive\n\n").encode()
