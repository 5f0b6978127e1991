"""Storing a new response, and the routes under `/v1/responses/ID`."""

import asyncio
import json
from functools import partial
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field

from mlxglm.api.request import Json
from mlxglm.engine.engine import Engine
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import RequestError
from mlxglm.replies.conversations import validating
from mlxglm.replies.generations import Generation
from mlxglm.replies.recorder import Recorder
from mlxglm.replies.service import ReplyService
from mlxglm.server.respond import send_stream
from mlxglm.server.responses.answer import StoredAnswer, not_found
from mlxglm.server.responses.replay import response_of
from mlxglm.server.responses.store import ResponseStore, StoredResponse
from mlxglm.server.watching import watching

_RESPONSE = "/v1/responses/{id:resp_[^/]*}"  # The API has other paths at this level, which must stay a 404.


class _Query(BaseModel):
    stream: Annotated[Literal["false", "true"], BeforeValidator(str.lower)] = "false"
    starting_after: Annotated[int, Field(ge=-1, lt=2**63)] = -1
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Annotated[Literal["desc", "asc"], BeforeValidator(str.lower)] = "desc"
    after: str | None = None


class ResponseRoutes:
    def __init__(self, engine: Engine, service: ReplyService, store: ResponseStore) -> None:
        self._engine, self._service, self._store = engine, service, store
        service.upkeep.append(store.prune)
        service.on_let_go.append(self._let_go)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(_RESPONSE, self._retrieve, allow_head=False),
            web.delete(_RESPONSE, self._delete),
            web.post(f"{_RESPONSE}/cancel", self._cancel),
            web.get(f"{_RESPONSE}/input_items", self._list_input_items),
        ]

    def record(self, response: StoredResponse, sequence: Sequence) -> Recorder:
        """Starts to store a new response."""
        engine, request = self._engine, sequence.request
        generation = Generation(response.id, engine.fingerprint, len(request.prompt))
        if response.head["background"]:
            generation = Generation.in_background(response.id, request, engine.fingerprint, engine.plan.context_length)
        recorder = Recorder(generation, sequence, self._store.generations, partial(self._store.insert, response))
        self._store.recorded[response.id] = response, recorder
        self._service.add(recorder)
        return recorder

    def _let_go(self, response_id: str) -> None:
        if self._store.recorded.pop(response_id, None):
            self._store.prune()

    def _find(self, response_id: str) -> tuple[Json, Generation]:
        if (response := self._store.load(response_id)) and (generation := self._service.find(response_id)):
            return response.head, generation
        raise not_found(response_id)

    def _response(self, response_id: str) -> Json:
        """One that cannot go on for now is `queued`, and has a `waiting_reason`."""
        head, generation = self._find(response_id)
        reason = None if generation.ending else self._service.why_waiting(response_id)
        return response_of(head, generation) | ({"status": "queued", "waiting_reason": reason} if reason else {})

    async def _retrieve(self, request: web.Request) -> web.StreamResponse:
        query, response_id = _query_of(request), request.match_info["id"]
        if query.stream == "false":
            return web.json_response(await asyncio.to_thread(self._response, response_id))
        head, generation = await asyncio.to_thread(self._find, response_id)
        source = self._service.recorders.get(response_id) or generation
        return await send_stream(request, StoredAnswer(self._service, head, source, query.starting_after))

    async def _delete(self, request: web.Request) -> web.Response:
        def delete(response_id: str) -> None:
            self._engine.forget([response_id])  # First, since the cached prompt may outlast an expired response.
            if not self._store.delete(response_id):
                raise not_found(response_id)
            self._service.running(response_id)  # which stops it

        await asyncio.to_thread(delete, response_id := request.match_info["id"])
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    async def _cancel(self, request: web.Request) -> web.Response:
        def cancel(response_id: str) -> Json:
            if not self._find(response_id)[1].background:
                raise RequestError(
                    "Only a response that was created with background can be cancelled. "
                    "Close the connection of any other."
                )
            self._service.cancel(response_id)
            return self._response(response_id)

        return web.json_response(await asyncio.to_thread(cancel, request.match_info["id"]))

    async def _list_input_items(self, request: web.Request) -> web.Response:
        """All that came before the response's own output, as far back as it is stored."""
        query, response_id = _query_of(request), request.match_info["id"]
        if not (chain := await asyncio.to_thread(self._store.chain, response_id)):
            raise not_found(response_id)
        items = [item for each in chain[:-1] for item in (*each.input, *(each.output or ()))] + chain[-1].input
        items = items[:: -1 if query.order == "desc" else 1]
        if query.after is not None:
            if query.after not in (ids := [item["id"] for item in items]):
                raise RequestError("after is not the id of one of this response's input items.", "after")
            items = items[ids.index(query.after) + 1 :]
        page = items[: query.limit]
        first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
        body = {"object": "list", "data": page, "first_id": first_id, "last_id": last_id, "has_more": page != items}
        return web.json_response(text=await asyncio.to_thread(json.dumps, body))


async def first_write(recorder: Recorder) -> None:
    """Returns when the response can be found by its id."""
    with watching([recorder]) as changed:
        if not recorder.flushes:
            await changed.wait()


def _query_of(request: web.Request) -> _Query:
    with validating():
        return _Query.model_validate(dict(request.query))
