"""What sending a draft would cost, and why it could not be answered."""

from itertools import takewhile
from operator import eq

from mlxglm.api.request import Json
from mlxglm.plan.forecast import reading_seconds
from mlxglm.replies.chats import Chats
from mlxglm.replies.conversations import ROOT, Conversation, Turn
from mlxglm.server.page.commands import MessageDraft

MARGIN_TOKENS = 16  # A message may take a few more tokens inside its prompt than alone.


class Estimator:
    """Blocking. It counts what comes before a draft once, and not again at each pause in the typing."""

    def __init__(self, chats: Chats) -> None:
        self._store, self._prompter = chats.store, chats.prompter
        self._counted: tuple[object, int, Json | None] = (None, 0, None)

    def cost(self, text: str) -> Json:
        tokens = self._prompter.count(text)
        return {"tokens": tokens, "seconds": reading_seconds(self._prompter.model.first_token_seconds, tokens)}

    def estimate(self, draft: MessageDraft, user: str) -> Json:
        revision = draft.parent and self._store.revision(draft.conversation, user)
        conversation = Conversation() if draft.parent == ROOT else self._store.load(draft.conversation, user)
        draft.apply_settings(conversation)
        if running := conversation.running:
            running.answer += "."  # It will have an answer by then, and so be sent.
        turn = Turn(parent=draft.parent, question=draft.question, files=draft.files)
        key = draft.conversation, revision, draft.parent, draft.settings
        if (counted := self._counted)[0] != key:
            before = self._prompter.prompt_tokens(conversation, Turn(parent=draft.parent))
            counted = self._counted = key, before, self._rereading(conversation, turn)
        cost = self.cost(turn.message)
        room = self._prompter.model.context_length - counted[1] - cost["tokens"]
        overflow = self._prompter.overflow(conversation, turn) if room < MARGIN_TOKENS else None
        return {**cost, "room": room, "overflow": overflow and overflow.message, "rereading": counted[2]}

    def _rereading(self, conversation: Conversation, draft: Turn) -> Json | None:
        """Why the draft would make the model read earlier turns again, the cost, and the settings that avoid it."""
        turns, last = [turn for turn in conversation.before(draft) if turn.is_sent], conversation.last_prompt
        if not (turns and last):
            return None
        system, undo = conversation.system, None
        changed = (name for name in ("thinking", "system") if getattr(last, name) != getattr(conversation, name))
        if cause := next(changed, None):
            undo = {cause: getattr(last, cause)}
        elif turns[-1].model not in (None, self._prompter.model.name):
            cause = "model"
        elif turns[-1].id in last.turns:  # Any other version was read when it was answered.
            same = len(list(takewhile(bool, map(eq, (turn.id for turn in turns), last.turns))))
            cause, system, turns = "history", "", turns[same:]
        if not (cause and turns):
            return None
        text = system + "".join(f"{turn.message}\n{turn.answer}\n" for turn in turns)
        return {"cause": cause, "undo": undo, **self.cost(text)}
