"""Conversations as one JSON file, out of the store and into it."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal

from mlxglm.errors import DamageError, RequestError
from mlxglm.replies.conversation_store import ConversationStore
from mlxglm.replies.conversations import Conversation, validating

KIND, FORMAT = "mlxglm-conversations", 1

_LOCAL: dict[str, Any] = {"is_imported": True, "turns": {"__all__": {"generation"}}}  # They hold only in this store.
# What changes by only reading a conversation, or says nothing of what was said.
_PASSING: dict[str, Any] = dict.fromkeys(("id", "updated_at", "chosen", "last_prompt", "is_imported"), True) | {
    "turns": {"__all__": {"is_unread"}}
}

Outcome = Literal["new", "copied", "present"]


def export_text(store: ConversationStore, ids: Iterable[str]) -> Iterator[str]:
    """The file in pieces, with a line for each conversation. It is ASCII, so no terminal obeys any of it.

    After the last piece, it raises `DamageError` for any that it had to leave out.
    """
    yield f'{{"kind": "{KIND}", "version": {FORMAT}, "conversations": ['
    separator, damaged = "", []
    for conversation_id in ids:
        try:
            yield f"{separator}\n{json.dumps(store.snapshot(conversation_id).model_dump(exclude=_LOCAL))}"
            separator = ","
        except DamageError:
            damaged.append(conversation_id)
    yield "\n]}\n"
    if damaged:
        raise DamageError(f"The export leaves out what is damaged: {', '.join(damaged)}. It has all the others.")


def read_export(name: str, data: bytes) -> list[Conversation]:
    """Raises `RequestError`, with the place and the cause, unless all of the file is understood."""
    try:
        file = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not valid JSON: {error}.") from None
    if not (isinstance(file, dict) and file.get("kind") == KIND):
        raise RequestError(f'{name} is not from `mlxglm chats export`: it has no "kind": "{KIND}".')
    if not isinstance(version := file.get("version"), int) or version < 1:
        raise RequestError(f'{name} must have a "version" that is a number, such as {FORMAT}.')
    if version > FORMAT:
        raise RequestError(f"{name} has format {version}, and this mlxglm reads format {FORMAT}. Upgrade mlxglm.")
    if not isinstance(records := file.get("conversations"), list):
        raise RequestError(f'{name} has no list of "conversations".')
    return [_conversation(record, f"{name}, conversation {number}") for number, record in enumerate(records, 1)]


def import_all(store: ConversationStore, conversations: Iterable[Conversation]) -> Counter[Outcome]:
    """Adds all or none, and changes nothing that is there."""
    with store.database.writing():
        return Counter(_import(store, conversation) for conversation in conversations)


def _conversation(record: object, place: str) -> Conversation:
    try:
        with validating():
            conversation = Conversation.model_validate(record, extra="forbid")  # A misspelt key would lose its text.
    except RequestError as error:
        raise RequestError(f"{place}: {error}") from None
    if not all("id" in each.model_fields_set for each in (conversation, *conversation.turns)):
        raise RequestError(f'{place}: it and each of its turns must have an "id".')
    conversation.is_imported = True
    for turn in conversation.turns:
        turn.generation, turn.state = None, "stopped" if turn.state == "running" else turn.state
    return conversation


def _import(store: ConversationStore, conversation: Conversation) -> Outcome:
    """A copy's id follows from its content, so the next import of the same file finds it."""
    content, own_id = conversation.model_dump_json(exclude=_PASSING), conversation.id
    while not store.add(conversation):
        with suppress(DamageError):  # The file then brings it back, as a copy.
            if store.snapshot(conversation.id).model_dump_json(exclude=_PASSING) == content:
                return "present"
        copy_id = hashlib.sha256((conversation.id + content).encode()).hexdigest()[:24]
        conversation = conversation.model_copy(update={"id": copy_id})
    return "new" if conversation.id == own_id else "copied"
