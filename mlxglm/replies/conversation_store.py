"""Conversations in the database, and who may see each."""

import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlxglm.errors import NotFoundError, RequestError
from mlxglm.prompt_cache.claims import ALL_CHATS, ALL_RESPONSES
from mlxglm.replies.conversations import Conversation, Turn, validating
from mlxglm.replies.generations import Generation
from mlxglm.replies.store import GenerationStore
from mlxglm.sizes import MIB, format_size

OWNER = ""  # the user who sees every conversation. Any other sees only those that it began.
MAX_CONVERSATION_BYTES = 32 * MIB
EXCERPT_CHARACTERS = 40  # on each side of a match


class Summary(NamedTuple):
    id: str
    title: str
    updated_at: float
    turns: int
    is_unread: bool
    is_running: bool
    found_in: str | None = None  # the first turn that matches a search
    excerpt: str | None = None


class ConversationStore:
    """Each method is one transaction. All raise `StoreError`, and `NotFoundError` for what the user may not see."""

    def __init__(self, generations: GenerationStore, forget: Callable[[list[str]], None]) -> None:
        """`forget` takes owners' text out of the prompt cache, as `Engine.forget` does."""
        self.generations, self.database, self._forget = generations, generations.database, forget
        generations.on_end.append(self._take_answer)

    def summaries(self, user: str = OWNER, search: str = "", limit: int | None = None) -> list[Summary]:
        """The latest first. With `search`, those that have each of its words in any letter case."""
        words = [re.compile(re.escape(word), re.IGNORECASE) for word in search.split()]
        running = {entry.conversation for entry in self.generations.unfinished().values()}
        query = f"SELECT id, title, updated_at, turns, is_unread, {'document' if words else 'NULL'} FROM conversations "
        found: list[Summary] = []
        with self.database.reading() as sql:
            for row in sql.execute(query + f"WHERE {_visible_to(user)} ORDER BY updated_at DESC", {"user": user}):
                summary = Summary(row[0], row[1], row[2], row[3], bool(row[4]), row[0] in running)
                if len(found) == limit:
                    break
                if not words:
                    found.append(summary)
                elif match := _match(row[5], words):
                    found.append(summary._replace(found_in=match[0], excerpt=match[1]))
        return found

    def full_id(self, start: str) -> str:
        """The id of the one conversation of the owner's that has this id, or whose id starts so."""
        query = "SELECT id FROM conversations WHERE id BETWEEN ?1 AND ?1 || '~' ORDER BY id LIMIT 2"
        with self.database.reading() as sql:
            ids = [str(row[0]) for row in sql.execute(query, [start])] if start and start.isascii() else []
        if not ids:
            raise NotFoundError(f"There is no conversation {start[:64]!r}. `mlxglm chats list` shows their ids.")
        if len(ids) > 1 and ids[0] != start:
            raise RequestError(f"Several ids start with {start}, such as {ids[0]} and {ids[1]}. Give more of it.")
        return ids[0]

    def revision(self, conversation_id: str, user: str = OWNER) -> int:
        """A number that grows with each change, except for the text of a running answer."""
        with self.database.reading() as sql:
            return int(_column(sql, "revision", conversation_id, user))

    def load(self, conversation_id: str, user: str = OWNER) -> Conversation:
        with self.database.reading() as sql:
            return _parse(_column(sql, "document", conversation_id, user))

    def snapshot(self, conversation_id: str, user: str = OWNER) -> Conversation:
        """A copy that stands alone: a running answer is there as if it had just been stopped."""
        with self.database.reading():
            conversation = self.load(conversation_id, user)
            for turn in conversation.turns:
                if turn.state == "running":
                    turn.take(self.generations.load(turn.generation or ""))
        return conversation

    def add(self, conversation: Conversation, user: str = OWNER) -> bool:
        """Returns False, and changes nothing, if its id is taken."""
        if conversation.id in (ALL_CHATS, ALL_RESPONSES):  # Deleting it would empty the prompt cache for everyone.
            return False
        with self.database.writing() as sql:
            statement = "INSERT OR IGNORE INTO conversations VALUES (?, ?, 0, 0, '', 0, 0, '')"
            if is_new := sql.execute(statement, [conversation.id, user]).rowcount > 0:
                self._write(sql, conversation)
        return is_new

    @contextmanager
    def editing(self, conversation_id: str, user: str = OWNER) -> Iterator[Conversation]:
        """Saves what the block changes. The turns that it deletes are stopped, and taken out of the prompt cache."""
        with self.database.writing(create=False) as sql:
            conversation = self.load(conversation_id, user)
            before = {turn.id: turn.generation for turn in conversation.turns}
            with validating():
                yield conversation
            self._write(sql, conversation)
            if deleted := before.keys() - {turn.id for turn in conversation.turns}:
                sql.executemany("DELETE FROM generations WHERE id = ?", [[before[turn]] for turn in deleted])
                self.database.note_deletion()
        if deleted:
            self._forget([turn_owner(conversation_id, turn) for turn in deleted])
            self.database.erase_deleted()

    def delete(self, conversation_id: str, user: str = OWNER) -> None:
        """Stops its running answer, and takes its text out of the prompt cache."""
        self.revision(conversation_id, user)
        self._forget([conversation_id])
        self.database.delete("DELETE FROM conversations WHERE id = ?", conversation_id)

    def clear(self) -> int:
        """Deletes every conversation, and returns how many there were."""
        self._forget([ALL_CHATS])
        return self.database.delete("DELETE FROM conversations")

    def hand_to_owner(self, user: str) -> None:
        with self.database.writing(create=False) as sql:
            sql.execute("UPDATE conversations SET user = ? WHERE user = ?", [OWNER, user])

    def _write(self, sql: sqlite3.Connection, conversation: Conversation, *, is_bounded: bool = True) -> None:
        document, turns = conversation.model_dump_json(), conversation.turns
        (earlier,) = sql.execute(
            "SELECT length(document) FROM conversations WHERE id = ?", [conversation.id]
        ).fetchone()
        if is_bounded and len(document) > max(MAX_CONVERSATION_BYTES, earlier + 1024):
            raise RequestError(f"A conversation may have {format_size(MAX_CONVERSATION_BYTES)}. Start a new one.")
        summary = [conversation.updated_at, conversation.title, len(turns), any(turn.is_unread for turn in turns)]
        sql.execute(
            "UPDATE conversations SET revision = revision + 1, updated_at = ?, title = ?, turns = ?, is_unread = ?, "
            "document = ? WHERE id = ?",
            [*summary, document, conversation.id],
        )

    def _take_answer(self, generation: Generation) -> None:
        """Moves an ended generation's text into its turn. Its row stays, to tell a process that runs it to stop."""
        with self.database.writing() as sql:
            query = "SELECT key, conversation FROM generations WHERE id = ?"
            key, conversation_id = sql.execute(query, [generation.id]).fetchone()
            if conversation_id is None:
                return
            conversation = self.load(conversation_id)
            for turn in conversation.turns:
                if turn.generation == generation.id:
                    turn.take(generation)
            conversation.updated_at = time.time()
            self._write(sql, conversation, is_bounded=False)
            sql.execute("DELETE FROM steps WHERE generation = ?", [key])
            self.generations.drop_request(generation.id)


def turn_owner(conversation_id: str, turn_id: str) -> str:
    """The name under which the prompt cache knows a turn's text."""
    return f"{conversation_id}/{turn_id}"


def _visible_to(user: str) -> str:
    return "true" if user == OWNER else "user = :user"


def _column(sql: sqlite3.Connection, name: str, conversation_id: str, user: str) -> str:
    query = f"SELECT {name} FROM conversations WHERE id = :id AND {_visible_to(user)}"
    if not (
        conversation_id.isascii() and (row := sql.execute(query, {"id": conversation_id, "user": user}).fetchone())
    ):
        raise NotFoundError(f"There is no conversation {conversation_id[:64]!r}.")
    return str(row[0])


def _parse(document: str) -> Conversation:
    """A key that damage has changed is refused, or the next edit would overwrite the text under it."""
    return Conversation.model_validate_json(document, extra="forbid")


def _match(document: str, words: list[re.Pattern[str]]) -> tuple[str | None, str] | None:
    """The turn in which the first word first is, and the text around it. None unless all the words are somewhere."""
    try:
        conversation = _parse(document)
    except ValueError:
        return None, "This conversation is damaged, so it could not be searched."
    places: list[tuple[Turn | None, str]] = [
        (turn, text) for turn in conversation.turns for text in (turn.message, turn.answer, turn.reasoning)
    ]
    places += [(None, conversation.title), (None, conversation.system)]
    if not all(any(word.search(text) for _, text in places) for word in words):
        return None
    turn, match = next((turn, match) for turn, text in places if (match := words[0].search(text)))
    excerpt = match.string[max(0, match.start() - EXCERPT_CHARACTERS) : match.end() + EXCERPT_CHARACTERS]
    return turn.id if turn else None, " ".join(excerpt.split())
