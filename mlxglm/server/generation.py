"""A task while the engine works on it, as one stream of events on the event loop."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Self

from mlxglm.engine.engine import Engine
from mlxglm.engine.events import Event, Finished, Progress, Token
from mlxglm.engine.job import Job
from mlxglm.server.choice import Delta
from mlxglm.server.failure import ShutdownError
from mlxglm.server.prepare import Prepared


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Generation:
    """Entering submits a job for each choice. Leaving, for whatever reason, cancels those that still run."""

    def __init__(self, engine: Engine, prepared: Sequence[Prepared]) -> None:
        self._engine, self._prepared = engine, prepared
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue()
        self._jobs: list[Job] = []
        self._unfinished = len(prepared)
        self._cached_tokens = 0
        self.progress: Progress | None = None  # the latest, until the first token

    def __enter__(self) -> Self:
        try:
            for index, prepared in enumerate(self._prepared):
                self._jobs.append(self._engine.submit(prepared.request, partial(self._hand_over, index)))
        except BaseException:
            self._cancel()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._cancel()

    @property
    def done(self) -> bool:
        return self._unfinished == 0

    @property
    def usage(self) -> Usage:
        """Counts the tokens that were used, not those that the engine made before a cancellation reached it."""
        completion_tokens = sum(prepared.choice.tokens for prepared in self._prepared)
        return Usage(len(self._prepared[0].request.prompt), self._cached_tokens, completion_tokens)

    def abort(self, error: Exception) -> None:
        """Make `next` raise `error`."""
        self._events.put_nowait(error)

    async def next(self, deadline: float) -> Progress | Delta | None:
        """None if the loop's clock reaches `deadline` first, or if the engine said nothing that a client needs."""
        try:
            async with asyncio.timeout_at(deadline):
                item = await self._events.get()
        except TimeoutError:
            return None
        if isinstance(item, Exception):
            raise item
        index, event = item
        match event:
            case Progress():
                self.progress = event
                return event
            case Token():
                self.progress = None
                return self._token(index, event)
            case Finished():
                return self._finished(index, event)

    def _token(self, index: int, token: Token) -> Delta | None:
        choice = self._prepared[index].choice
        if choice.finish_reason:
            return None
        delta = choice.feed(token)
        if delta.finish_reason:
            self._jobs[index].cancel()
        return delta

    def _finished(self, index: int, event: Finished) -> Delta | None:
        self._unfinished -= 1
        if index == 0:
            self._cached_tokens = event.stats.cached_tokens
        choice = self._prepared[index].choice
        if choice.finish_reason:
            return None
        if event.reason in ("error", "cancelled"):
            raise event.error or ShutdownError("The engine stopped before the reply was complete. Try again.")
        return choice.finish(truncated=event.reason == "length")

    def _hand_over(self, index: int, event: Event) -> None:
        """Runs on the engine's thread."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    def _cancel(self) -> None:
        for job in self._jobs:
            job.cancel()
