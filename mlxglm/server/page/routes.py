"""The page's routes. They are not public: the page and the server always come from the same release."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel

from mlxglm.api.body import parse_body
from mlxglm.api.request import Json
from mlxglm.engine.engine import Engine
from mlxglm.errors import StoreError
from mlxglm.markdown.formatter import Formatter
from mlxglm.markdown.tree import MAX_CHARACTERS
from mlxglm.replies.attachments import read_attachment
from mlxglm.replies.conversations import validating
from mlxglm.replies.importers import PageRecord, import_page_record
from mlxglm.server.body import BodyReader
from mlxglm.server.guard import Guard, browser_of
from mlxglm.server.options import ServerOptions
from mlxglm.server.page.commands import Command, MessageDraft, run_command
from mlxglm.server.page.estimates import Estimator
from mlxglm.server.page.state import ConversationViews, Listing, Poll, describe_server
from mlxglm.server.stores import Stores

Body = TypeVar("Body", bound=BaseModel)

FORMATTING_THREADS = 4  # so that a slow text holds up no other

_FOLDER = Path(__file__).with_name("static")
FILES = {"/" if path.name == "index.html" else f"/{path.name}": path for path in _FOLDER.iterdir()}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
    "X-DNS-Prefetch-Control": "off",  # or a link in an answer would be looked up before any click
    "Cache-Control": "no-cache",
}


class PageRoutes:
    def __init__(
        self,
        engine: Engine,
        options: ServerOptions,
        stores: Stores,
        guard: Guard,
        bodies: BodyReader,
        health: Callable[[], Json],
    ) -> None:
        self._engine, self._options, self._stores = engine, options, stores
        self._guard, self._bodies, self._health = guard, bodies, health
        self._views, self._estimator = ConversationViews(engine, stores), Estimator(stores.chats)
        self._formatter, self._formatting = Formatter(), ThreadPoolExecutor(FORMATTING_THREADS, "mlxglm-markdown")

    def routes(self) -> list[web.RouteDef]:
        return [
            *(web.get(path, _file) for path in FILES),
            web.get("/page/state", self._state),
            self._post("/page/list", Listing, self._views.listing),
            self._post("/page/command", Command, partial(run_command, self._stores.chats)),
            self._post("/page/estimate", MessageDraft, self._estimator.estimate),
            self._post("/page/import", PageRecord, self._import),
            web.post("/page/sign-in", self._sign_in),
            web.post("/page/file", self._read_file),
            web.post("/page/markdown", self._markdown),
        ]

    def close(self) -> None:
        self._formatting.shutdown(wait=False, cancel_futures=True)
        self._formatter.close()

    async def _state(self, request: web.Request) -> web.Response:
        state = {**self._health(), **describe_server(self._engine, self._options)}
        state["is_stopping"] = self._stores.service.refusal is not None and self._engine.failure is None
        state["is_owner"] = self._guard.is_owner(request)
        with validating():
            poll = Poll.model_validate(dict(request.query))
        state |= await asyncio.to_thread(self._views.poll, poll, self._guard.user_of(request))
        return await asyncio.to_thread(web.json_response, state, headers={"Cache-Control": "no-store"})

    def _post(self, path: str, kind: type[Body], use: Callable[[Body, str], object]) -> web.RouteDef:
        def work(raw: bytes, user: str) -> web.Response:
            try:
                with validating():
                    return web.json_response(use(kind.model_validate(parse_body(raw)), user))
            except StoreError as error:  # The page tries again.
                raise web.HTTPServiceUnavailable(text=str(error)) from None

        async def handle(request: web.Request) -> web.Response:
            if (user := self._guard.user_of(request)) is None:
                raise web.HTTPForbidden(text="Only the chat page may use this route.")
            async with self._bodies.read(request) as raw:
                return await asyncio.to_thread(work, raw, user)

        return web.post(path, handle)

    def _import(self, record: PageRecord, user: str) -> Json:
        if (error := self._stores.responses.unimported) and not all(turn.settled for turn in record.turns):
            raise StoreError(str(error))  # Its answer may be among those responses.
        store = self._stores.chats.store
        import_page_record(store, record, user)
        return {"is_on_disk": store.database.path is not None}

    async def _sign_in(self, request: web.Request) -> web.Response:
        if not self._guard.is_owner(request):
            raise web.HTTPUnauthorized(text="That is not the owner's link of this server.")
        if browser := browser_of(request):
            await asyncio.to_thread(self._stores.chats.store.hand_to_owner, browser)
        return web.json_response(None)

    async def _read_file(self, request: web.Request) -> web.Response:
        def read(raw: bytes) -> web.Response:
            file = read_attachment(request.query.get("name", "")[:255], raw)
            return web.json_response(file.model_dump() | self._estimator.cost(file.text))

        async with self._bodies.read(request) as raw:
            return await asyncio.to_thread(read, raw)

    async def _markdown(self, request: web.Request) -> web.Response:
        async with self._bodies.read(request) as raw:
            text = raw.decode(errors="replace")
            work = asyncio.wrap_future(self._formatting.submit(self._formatter.tree_json, text))
            if len(text) > MAX_CHARACTERS:  # Only such a text keeps other large bodies waiting, to bound their memory.
                await work
        return web.json_response(body=await work)


async def _file(request: web.Request) -> web.FileResponse:
    return web.FileResponse(FILES[request.path], headers=_HEADERS)
