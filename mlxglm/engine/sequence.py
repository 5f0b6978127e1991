"""The state of one request."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.outputs import Outcome, Progress, Stats, Token
from mlxglm.engine.reply import ReplyDecoder
from mlxglm.engine.request import Request
from mlxglm.prompt_cache.claims import Claim

log = logging.getLogger(__name__)

State = Literal["queued", "prefill", "decode", "finished"]
FinishReason = Literal["stop", "length", "cancelled", "error"]


class Sequence:
    """A request, its state, and an append-only log of the reply's tokens.

    Any thread may read it, finish it or call `adopt`. The rest is called on the engine's thread. A reader that sees
    the state "finished" and then reads the log has the whole reply.
    """

    def __init__(self, id: int, request: Request, context_length: int, tokenizer: ChatTokenizer) -> None:
        self.id, self.request, self.tokenizer = id, request.seeded(), tokenizer
        self.claim = Claim(request.owners)
        self.state: State = "queued"
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.log: list[Token] = []  # without a stop token
        self.stop_token: Token | None = None
        self.scores: list[Token] = []  # of the prompt's tokens after the first; complete before the log begins
        self.token_ids = list(request.prompt)  # then every sampled token, a stop token included
        self.computed = 0  # of those, how many are in the KV cache
        self.progress: Progress | None = None
        self.stats = Stats(prompt_tokens=len(request.prompt))
        self.watchers: list[Callable[[], None]] = []  # called after each change, on the thread that made it
        self._max_tokens = request.token_limit(context_length)
        ends_on_text = request.reply.stop_strings or request.reply.one_call
        self._decoder = ReplyDecoder(request.reply, tokenizer) if ends_on_text else None
        self._lock = threading.Lock()
        self._take_generated()

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self._max_tokens - len(self.log)

    @property
    def max_length(self) -> int:
        """The most tokens that the prompt and the reply can have together."""
        return len(self.request.prompt) + self._max_tokens

    @property
    def is_scoring(self) -> bool:
        """Whether tokens of its prompt have yet to be scored."""
        return self.request.score_prompt and len(self.scores) < len(self.request.prompt) - 1

    @property
    def restorable(self) -> int:
        """How many tokens the prompt cache may supply. It has no final states, which scores and the next token need."""
        return len(self.scores) if self.is_scoring else len(self.token_ids) - 1

    @property
    def new_tokens(self) -> int:
        """How many of the tokens in its log this process generated."""
        return max(0, len(self.log) - len(self.request.generated))

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding. The prefill gives the first token, so that one does not count."""
        seconds = self.stats.decode_seconds
        return max(0, len(self.token_ids) - self._given_tokens - 1) / seconds if seconds else 0.0

    def adopt(self, seed: int | None, tokens: list[Token], scores: list[Token]) -> bool:
        """Goes on from the seed, log and scores of an earlier run of the same request, unless it has started itself."""
        with self._lock:
            if self.state != "queued" or self.log or self.scores:
                return False
            sampling = replace(self.request.sampling, seed=seed)
            self.request = replace(self.request, sampling=sampling, generated=tokens, scored=scores)
            self._take_generated()
        self._notify()
        return True

    def enter(self, state: Literal["queued", "prefill"]) -> None:
        with self._lock:
            if not self.finished:
                self.state = state

    def apply(self, outcome: Outcome) -> None:
        """Appends the outcome's tokens, up to the one that ends the reply."""
        with self._lock:
            if self.finished:
                return
            self.stats.add(outcome.stats)
            # A resumed reply may find its own earlier tokens in the prompt cache too.
            self.stats.cached_tokens = min(self.stats.cached_tokens, self.stats.prompt_tokens)
            self.progress = outcome.progress or self.progress
            if outcome.computed is not None:
                self.computed = outcome.computed
            self.scores += outcome.scores
            reason: FinishReason | None = "error" if outcome.error else None
            for token in outcome.tokens:
                reason = reason or self._append(token)
            if reason:
                self._finish(reason, outcome.error)
        self._notify()

    def cancel(self, cause: Exception | None = None) -> None:
        """The engine drops it before the next layer, and saves its work. Followers are told the `cause`."""
        with self._lock:
            if self.finished:
                return
            self._finish("cancelled", cause)
        self._notify()

    def _take_generated(self) -> None:
        self.scores = list(self.request.scored)
        if self.is_scoring:  # The reply follows the scores, and its seed will give the same tokens again.
            self.request = replace(self.request, generated=())
        for token in self.request.generated:
            if not self.finished and (reason := self._append(token)):
                self._finish(reason, None)
        self._given_tokens = len(self.token_ids)
        if not self.finished:
            self.state = "queued"

    def _append(self, token: Token) -> FinishReason | None:
        self.state = "decode"
        self.token_ids.append(token.id)
        if not self.room:
            return "length"
        if token.id in self.request.stop_ids:
            self.stop_token = token
            return "stop"
        self.log.append(token)
        self.stats.generated_tokens += 1
        if self._decoder and self._decoder.feed(token).finish_reason:
            return "stop"
        return None if self.room else "length"

    def _finish(self, reason: FinishReason, error: Exception | None) -> None:
        self.finish_reason, self.error = reason, error
        self.state = "finished"

    def _notify(self) -> None:
        for watcher in list(self.watchers):
            try:
                watcher()
            except Exception:
                log.exception("A watcher of request %d failed.", self.id)
