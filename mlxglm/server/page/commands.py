"""What the page can do to a conversation. A command that arrives twice, after a lost reply, takes effect once."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from mlxglm.errors import BusyError, NotFoundError, RequestError
from mlxglm.replies.chats import Chats
from mlxglm.replies.conversations import ROOT, Attachment, Conversation, Id, Text, Turn


class MessageDraft(BaseModel):
    """A message, where it goes, and the settings that change before it."""

    conversation: Id
    parent: str = ROOT
    question: Text = ""
    files: list[Attachment] = []
    settings: dict[Literal["title", "system", "thinking", "temperature", "max_tokens"], Any] = {}

    def apply_settings(self, conversation: Conversation) -> None:
        for name, value in self.settings.items():
            setattr(conversation, name, value)


class Command(MessageDraft):
    id: Id  # also that of the turn and the generation that it begins
    action: Literal["ask", "continue", "stop", "change", "show", "read", "remove", "put-back", "delete-turn", "delete"]
    target: str = ""  # a turn, or the generation to stop
    document: Conversation | None = None  # for a conversation that the server does not have


def run_command(chats: Chats, command: Command, user: str) -> None:
    store, key = chats.store, command.conversation
    if command.action == "delete":
        with suppress(NotFoundError):
            store.delete(key, user)
        return
    if command.document:
        for each in command.document.turns:  # A browser may name no generation, and no file for the terminal to open.
            each.state, each.generation = "stopped" if each.state == "running" else each.state, None
        store.add(command.document.model_copy(update={"id": key, "model": None, "chat_template": None}), user)
    if command.action == "stop":
        if (running := store.load(key, user).running) and running.generation == command.target:
            chats.stop(key, user)
        return
    with store.editing(key, user) as conversation:
        if not (conversation.find(command.id) or store.generations.load(command.id)):
            command.apply_settings(conversation)
            _edit(chats, conversation, command)


def _edit(chats: Chats, conversation: Conversation, command: Command) -> None:
    match command.action, conversation.find(command.target):
        case "ask", old:
            turn = _add_turn(conversation, command, old)
            try:
                chats.answer(conversation, turn, key=command.id)
            except (RequestError, BusyError) as error:  # The message is kept, and can be sent again.
                turn.state, turn.problem = "failed", str(error)
        case "continue", Turn(state="cut" | "stopped" | "failed") as turn:
            chats.answer(conversation, turn, key=command.id, ends_reasoning=bool(turn.reasoning.strip()))
        case "show", Turn() as turn:
            conversation.reveal(turn)
        case "read", Turn() as turn:
            turn.is_unread = False
        case "remove" | "put-back", Turn() as turn:
            turn.is_removed = command.action == "remove"
        case "delete-turn", Turn() as turn:
            conversation.delete(turn)


def _add_turn(conversation: Conversation, command: Command, old: Turn | None) -> Turn:
    """One that never got a word is replaced, at the end. Its id stays, and with it what the prompt cache has read."""
    turn = Turn(id=command.id, parent=command.parent, question=command.question, files=command.files)
    moves = turn.parent != ROOT and not conversation.find(turn.parent)
    if old and old.state != "running" and not (old.reasoning + old.answer).strip():
        turn.id, moves = old.id, moves or bool(conversation.children(old.id))
        conversation.delete(old)
    if moves:
        turn.parent = shown[-1].id if (shown := conversation.shown()) else ROOT
    conversation.add(turn)
    return turn
