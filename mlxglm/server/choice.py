"""One reply in the making: the engine's tokens in, reasoning, content and calls out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from mlxglm.chat.parser import Reply, ReplyParser
from mlxglm.chat.stops import StopMatcher
from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.events import Token
from mlxglm.server.task import Chat, Task

FinishReason = Literal["stop", "length", "tool_calls"]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass(frozen=True)
class Logprob:
    token: bytes
    logprob: float
    alternatives: Sequence["Logprob"] = ()

    @property
    def text(self) -> str:
        return self.token.decode(errors="replace")


@dataclass(frozen=True)
class Delta:
    """What a token added to the choice with this `index`. The last delta of a choice has a `finish_reason`."""

    index: int
    reply: Reply
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    stop_string: str | None = None


class Choice:
    def __init__(self, index: int, task: Task, tokenizer: ChatTokenizer, thinking: bool, tools: Sequence[Any]) -> None:
        self.tokens = 0
        self.finish_reason: FinishReason | None = None
        self._index = index
        self._vocabulary = tokenizer.vocabulary
        self._detokenizer = tokenizer.detokenizer()
        self._stops = StopMatcher(task.stop)
        self._one_call = not task.tool_choice.parallel
        self._called = False
        self._parser = ReplyParser(thinking=thinking, tools=tools) if isinstance(task.prompt, Chat) else None
        if self._parser and isinstance(task.prompt, Chat) and task.prompt.continued:
            self._parser.feed(".")  # Stands for the client's own start, so that a leading space is kept.

    def feed(self, token: Token) -> Delta:
        """May finish the choice before the engine does: at a stop string, or at the one call that was allowed."""
        self.tokens += 1
        reply = self._until_stop(self._parse(self._detokenizer.feed(token.id)))
        delta = Delta(self._index, reply, self._logprob(token))
        done = self._stops.matched is not None or (self._one_call and self._called)
        return self._finished(delta, truncated=False) if done else delta

    def finish(self, truncated: bool) -> Delta:
        reply = self._parse(self._detokenizer.finish())
        if self._parser:
            reply += self._parser.finish(truncated=truncated)
        return self._finished(Delta(self._index, self._until_stop(reply)), truncated)

    def _parse(self, text: str) -> Reply:
        return self._parser.feed(text) if self._parser else Reply(content=text)

    def _until_stop(self, reply: Reply) -> Reply:
        self._called |= bool(reply.tool_calls)
        return replace(reply, content=self._stops.feed(reply.content)) if reply.content else reply

    def _finished(self, delta: Delta, truncated: bool) -> Delta:
        matched = self._stops.matched
        self.finish_reason = "length" if truncated and matched is None else "tool_calls" if self._called else "stop"
        reply = delta.reply + Reply(content=self._stops.finish())
        return replace(delta, reply=reply, finish_reason=self.finish_reason, stop_string=matched)

    def _logprob(self, token: Token) -> Logprob | None:
        if token.logprob is None:
            return None
        spell = self._vocabulary.token_bytes
        alternatives = [Logprob(spell(i), max(_LOWEST_LOGPROB, logprob)) for i, logprob in token.top_logprobs]
        return Logprob(spell(token.id), max(_LOWEST_LOGPROB, token.logprob), alternatives)
