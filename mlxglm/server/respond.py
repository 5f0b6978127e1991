"""Sends a reply to the client, whole or as server-sent events, and keeps the connection alive meanwhile."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict

from aiohttp import web

from mlxglm.api.failure import Failure, error_body, explain
from mlxglm.api.request import Json
from mlxglm.engine.outputs import Progress
from mlxglm.server.answer import Answer

KEEP_ALIVE_SECONDS = 10.0
LATE_FAILURE = web.ResponseKey("late_failure", Failure)  # one that came after the status had been sent


async def send_stream(
    request: web.Request, answer: Answer, on_events: Callable[[], None] = lambda: None
) -> web.StreamResponse:
    """`on_events` is called whenever events other than keep-alives are sent."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    clock, progress = asyncio.get_running_loop().time, None
    deadline = clock() + KEEP_ALIVE_SECONDS
    try:
        async for update in answer.updates(KEEP_ALIVE_SECONDS / 10):
            if isinstance(update, Progress):
                await response.write(_comment(progress := update))
            elif update is not None:
                progress = None
                if frames := _frames(update):
                    on_events()
                    await response.write(frames)
                    deadline = clock() + KEEP_ALIVE_SECONDS
            if clock() >= deadline:
                # Some clients time the gaps between events, to which a comment makes no difference.
                await response.write(_comment(progress) + _frames(answer.keep_alive()))
                deadline = clock() + KEEP_ALIVE_SECONDS
    except ConnectionError:
        raise
    except Exception as error:
        response[LATE_FAILURE] = explain(error)
        await response.write(_frames(answer.fail(response[LATE_FAILURE])))
    await response.write_eof()
    return response


async def send_whole(request: web.Request, answer: Answer) -> web.StreamResponse:
    """Sends one JSON answer. While it is slow, line feeds precede it, so that no client's read times out."""
    response = web.StreamResponse(headers={"Content-Type": "application/json", "X-Accel-Buffering": "no"})
    clock = asyncio.get_running_loop().time
    deadline = clock() + KEEP_ALIVE_SECONDS
    try:
        async for update in answer.updates(KEEP_ALIVE_SECONDS / 10):
            if update is not None and not isinstance(update, Progress):
                deque(update, maxlen=0)
            if clock() >= deadline:
                await response.prepare(request)
                await response.write(b"\n")
                deadline = clock() + KEEP_ALIVE_SECONDS
        text = json.dumps(answer.whole())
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
