"""The HTTP routes and their middleware."""

import asyncio
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from mlxglm.api.adapter import Adapter, Api
from mlxglm.api.body import parse_body
from mlxglm.api.failure import Failure, error_body, explain
from mlxglm.api.paths import APIS
from mlxglm.api.prepare import build_requests
from mlxglm.api.request import Json
from mlxglm.api.responses import Response, ResponseEvents
from mlxglm.api.usage import usage_of
from mlxglm.engine.engine import Engine
from mlxglm.engine.request import Request
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import ShutdownError
from mlxglm.server.answer import Answer, DirectAnswer
from mlxglm.server.body import BodyReader
from mlxglm.server.guard import Guard
from mlxglm.server.monitor import Monitor
from mlxglm.server.options import ServerOptions
from mlxglm.server.page.routes import FILES as PAGE_FILES
from mlxglm.server.page.routes import PageRoutes
from mlxglm.server.respond import LATE_FAILURE, send_stream, send_whole
from mlxglm.server.responses.answer import StoredAnswer
from mlxglm.server.responses.intake import read_response
from mlxglm.server.responses.routes import ResponseRoutes, first_write
from mlxglm.server.responses.store import StoredResponse
from mlxglm.server.status import StatusRoutes
from mlxglm.server.stores import Stores
from mlxglm.server.takeover import Takeovers, key_of
from mlxglm.server.tokenizer_routes import tokenizer_routes

T = TypeVar("T")

_OPEN_ROUTES = (*PAGE_FILES, "/health")  # They need no API key.
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "10"}}
_CLIENT_LEFT = 499  # nginx's status for it; never sent
_SEQUENCES: web.RequestKey[list[Sequence]] = web.RequestKey("sequences")


class Server:
    def __init__(self, engine: Engine, options: ServerOptions, loopback: bool) -> None:
        self._engine, self._options = engine, options
        self._guard = Guard(options, loopback)
        self._monitor = Monitor(engine)
        self._workers = ThreadPoolExecutor(2, "mlxglm-prepare")  # Few, to bound the memory that large bodies take.
        self._bodies = BodyReader()
        self._stores = stores = Stores(engine, options)
        self._responses = ResponseRoutes(engine, stores.service, stores.responses)
        self._takeovers = Takeovers(engine)
        status = StatusRoutes(engine, self._monitor, options, stores.service)
        self._page = PageRoutes(engine, options, stores, self._guard, self._bodies, status.health)

        self.app = web.Application(middlewares=[self._observe])
        self.app.on_response_prepare.append(self._guard.add_cors_headers)
        self.app.on_startup.append(lambda app: asyncio.to_thread(stores.start))
        self.app.on_shutdown.append(lambda app: asyncio.to_thread(stores.service.stop))
        self.app.on_cleanup.append(self._close)
        self.app.add_routes(
            [
                *(web.post(path, partial(self._generate, api)) for path, api in APIS.items()),
                *self._responses.routes(),
                *tokenizer_routes(engine.tokenizer, options, self._use_body),
                *status.routes(),
                *self._page.routes(),
            ]
        )

    def refuse_new(self, error: Exception) -> None:
        self._stores.service.refusal = error

    @web.middleware
    async def _observe(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every request passes here: it is checked, any error takes the shape of its API, and it is logged."""
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "(no route)"
        started, status = time.monotonic(), _CLIENT_LEFT
        try:
            response = await self._answer(request, route, handler)
            status = response.get(LATE_FAILURE, response).status
            return response
        finally:
            usage = usage_of(request[_SEQUENCES]) if _SEQUENCES in request else None
            self._monitor.record(request.method, route, status, time.monotonic() - started, usage)

    async def _answer(self, request: web.Request, route: str, handler: Handler) -> web.StreamResponse:
        try:
            self._guard.check_site(request)
            if request.method == "OPTIONS":
                return web.Response(status=204)
            if route not in _OPEN_ROUTES:
                self._guard.check_key(request)
            return await handler(request)
        except ConnectionError:
            return web.Response(status=_CLIENT_LEFT)
        except Exception as error:
            if isinstance(error, web.HTTPException):
                failure = Failure(error.status, error.text or error.reason)
            else:
                failure = explain(error)
            traceback.clear_frames(error.__traceback__)  # They hold the body, in a cycle that is collected late.
            body = error_body(request.path, failure)
            return web.json_response(body, status=failure.status, headers=_ERROR_HEADERS.get(failure.status))

    async def _generate(self, api: Api, request: web.Request) -> web.StreamResponse:
        adapter, requests, stored, key = await self._use_body(request, partial(self._prepare, api))
        service = self._stores.service
        if stored and stored.head["background"]:
            self._check_running()
            background = self._responses.record(stored, self._engine.submit(requests[0])[0])
            await first_write(background)
            if not adapter.request.stream:
                return web.json_response(ResponseEvents(stored.head).response)  # `queued`, however soon it starts
            return await send_stream(request, StoredAnswer(service, stored.head, background))

        is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # The official SDKs send it.
        await self._takeovers.await_close(key, requests[0], is_retry=is_retry)
        self._check_running()
        attempt = self._takeovers.submit(key, requests, is_retry=is_retry)
        sequences = request[_SEQUENCES] = attempt.sequences
        recorder = self._responses.record(stored, sequences[0]) if stored else None
        answer: Answer = DirectAnswer(adapter, sequences)
        try:
            if stored and recorder:
                await first_write(recorder)
                answer = StoredAnswer(service, stored.head, recorder, in_foreground=True)
            if adapter.request.stream:
                return await send_stream(request, answer, attempt.note_events)
            return await send_whole(request, answer)
        finally:
            self._takeovers.leave(attempt)
            if recorder:
                recorder.cancel()
            for sequence in sequences:
                sequence.cancel()

    def _check_running(self) -> None:
        if (refusal := self._stores.service.refusal) is not None:
            raise ShutdownError(str(refusal))

    def _prepare(self, api: Api, body: Json) -> tuple[Adapter, list[Request], StoredResponse | None, str]:
        """A body's adapter and requests, its response if that is to be stored, and the key that marks a resend."""
        name, engine = self._options.model_name, self._engine
        adapter, stored, owners = (
            read_response(body, name, self._stores.responses) if api is Response else (api(body, name), None, [])
        )
        context, note = engine.plan.context_length, engine.plan.context_note
        requests = build_requests(adapter.request, engine.tokenizer, self._options, engine.sampling, context, note)
        adapter.request = replace(adapter.request, prompt="", more_prompts=())  # Messages may hold megabytes of images.
        return adapter, [replace(each, owners=owners) for each in requests], stored, key_of(requests)

    async def _use_body(self, request: web.Request, use: Callable[[Json], T]) -> T:
        async with self._bodies.read(request) as raw:
            return await asyncio.wrap_future(self._workers.submit(lambda: use(parse_body(raw))))

    async def _close(self, app: web.Application) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._page.close()
        await asyncio.to_thread(self._stores.close)
