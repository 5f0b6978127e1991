"""Reads a Responses request that may continue stored responses, refer to their items, or be stored itself."""

import json
from typing import NamedTuple

from mlxglm.api.request import Json
from mlxglm.api.responses import Response
from mlxglm.api.responses_items import item_type
from mlxglm.api.responses_request import StoreFields
from mlxglm.errors import NotFoundError, RequestError
from mlxglm.prompt_cache.claims import ALL_RESPONSES
from mlxglm.server.responses.items import MAX_ID_CHARACTERS, stored_items
from mlxglm.server.responses.store import KEPT_DAYS, MAX_CHAIN_BYTES, ResponseStore, StoredResponse
from mlxglm.sizes import MIB, format_size

MAX_STORED_BYTES = 8 * MIB  # of one request, as JSON without its images

_WHY_MISSING = f"Responses are kept for {KEPT_DAYS} days, unless `store` was false or they were deleted."
_SEND_ALL = "Send the whole conversation as input."


class Intake(NamedTuple):
    adapter: Response
    stored: StoredResponse | None  # None if it is not to be stored
    owners: list[str]  # Deleting any of these takes the request out of the prompt cache.


def read_response(body: Json, model_name: str, store: ResponseStore) -> Intake:
    """It reads the store, so keep it off the event loop."""
    fields = StoreFields.read(body)
    if fields.background and fields.store is False:
        raise RequestError("A background response must be stored, to be fetched later. Leave store out.", "store")
    earlier = [] if fields.previous_response_id is None else _chain(store, fields.previous_response_id)
    history = [item for response in earlier for item in (*response.input, *(response.output or ()))]
    owners = [ALL_RESPONSES, *(response.id for response in earlier)]
    items = _without_references(store, fields.input)
    adapter = Response({**body, "input": items, "background": None, "previous_response_id": None}, model_name, history)
    adapter.response["previous_response_id"] = fields.previous_response_id
    unstored = Intake(adapter, None, owners if earlier else [])
    if fields.store is False:
        return unstored

    head = {**adapter.head, **fields.model_dump(include={"background", "previous_response_id"}), "store": True}
    stored = StoredResponse(head, stored_items(items, head["id"], (item["id"] for item in history)))
    if len(json.dumps(stored)) <= MAX_STORED_BYTES:
        return Intake(adapter, stored, [*owners, stored.id])
    if fields.store or fields.background:
        raise RequestError(
            f"A stored request may have {format_size(MAX_STORED_BYTES)} of text. "
            "Send less, or set store to false and leave background out.",
            "store",
        )
    return unstored


def _chain(store: ResponseStore, response_id: str) -> list[StoredResponse]:
    chain, param = store.chain(response_id), "previous_response_id"
    if (missing := chain[0].head["previous_response_id"] if chain else response_id) is not None:
        message = f"Previous response with id {response_id[:MAX_ID_CHARACTERS]!r} not found."
        if missing != response_id:
            message = f"Response {response_id!r} continues {missing!r}, which is no longer stored."
        raise RequestError(f"{message} {_WHY_MISSING} {_SEND_ALL}", param, "previous_response_not_found")
    if chain[-1].output is None:
        raise RequestError(f"Response {response_id!r} has not finished. Wait for it, or cancel it.", param)
    return chain


def _without_references(store: ResponseStore, items: list[Json]) -> list[Json]:
    resolved, nbytes = [], 0
    for i, item in enumerate(items):
        if item_type(item) == "item_reference":
            item = _referenced(store, item.get("id"), f"input[{i}]")
            if (nbytes := nbytes + len(json.dumps(item))) > MAX_CHAIN_BYTES:
                limit = format_size(MAX_CHAIN_BYTES)
                raise RequestError(f"The referenced items have more than {limit}. Send fewer.", "input")
        resolved.append(item)
    return resolved


def _referenced(store: ResponseStore, item_id: object, where: str) -> Json:
    if not isinstance(item_id, str):
        raise RequestError(f"{where} is an item_reference, so it needs the id of an item.", where)
    if (item := store.item(item_id)) is None:
        message = f"Item with id {item_id[:MAX_ID_CHARACTERS]!r} not found. {_WHY_MISSING} Send the item itself."
        raise NotFoundError(message, where)
    return item
