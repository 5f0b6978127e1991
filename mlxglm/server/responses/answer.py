"""One client's view of a stored response, which may be finished, running here or running on another server."""

import asyncio
from collections.abc import AsyncIterator
from typing import cast

from mlxglm.api.adapter import Events
from mlxglm.api.failure import Failure, openai_error
from mlxglm.api.request import Json
from mlxglm.engine.outputs import Progress
from mlxglm.errors import NotFoundError, ShutdownError
from mlxglm.replies.generations import Generation
from mlxglm.replies.recorder import Recorder
from mlxglm.replies.service import ReplyService
from mlxglm.server.responses.items import MAX_ID_CHARACTERS
from mlxglm.server.responses.replay import Replay
from mlxglm.server.watching import wait_for, watching

FOLLOW_SECONDS = 0.25  # between looks at a reply that this server is not running
STEPS_AT_ONCE = 256  # The event loop serves others after this many.


class StoredAnswer:
    """Gives the events with a number above `after`.

    `in_foreground` marks the request that the reply belongs to. It is answered as if nothing were stored: it gets
    idle events, and a failed reply is its own failure. Any other stream has each event exactly once.
    """

    def __init__(
        self,
        service: ReplyService,
        head: Json,
        source: Recorder | Generation,
        after: int = -1,
        *,
        in_foreground: bool = False,
    ) -> None:
        self._service, self._source, self._after, self._in_foreground = service, source, after, in_foreground
        self._replay = Replay(head)

    async def updates(self, idle_seconds: float) -> AsyncIterator[Progress | Events | None]:
        shown: Generation | None = None
        progress: Progress | None = None
        while not self._replay.ended:
            source = self._source
            with watching([source, source.sequence] if isinstance(source, Recorder) else []) as changed:
                error = source.error if isinstance(source, Recorder) else None  # before the steps, so as to miss none
                generation = source.generation if isinstance(source, Recorder) else source
                if generation is not shown or self._replay.position < len(generation.steps):
                    shown, events = generation, self._replay.advance(generation, STEPS_AT_ONCE)
                    yield (event for event in events if cast(Json, event)["sequence_number"] > self._after)
                    progress = None  # Events end the sender's repeating of it, though the prefill may still be running.
                    await asyncio.sleep(0)
                elif isinstance(source, Generation):
                    await asyncio.sleep(FOLLOW_SECONDS)
                    self._source = await asyncio.to_thread(self._refresh, source)
                elif error:
                    raise error
                elif source.sequence.state in ("queued", "prefill") and source.sequence.progress is not progress:
                    yield (progress := source.sequence.progress)
                elif not await wait_for(changed, idle_seconds):
                    yield None
        if self._in_foreground and isinstance(self._source, Recorder) and self._source.error:
            raise self._source.error

    def keep_alive(self) -> Events:
        return self._replay.events.keep_alive() if self._in_foreground and not self._replay.ended else ()

    def fail(self, failure: Failure) -> Events:
        """Unless the reply has ended, this stream failed and not the response. So the error has no event number."""
        return () if self._replay.ended else [openai_error(failure)]

    def whole(self) -> Json:
        return self._replay.events.response

    def _refresh(self, known: Generation) -> Recorder | Generation:
        if self._service.refusal:
            raise self._service.refusal
        if reason := self._service.why_waiting(known.id):
            raise ShutdownError(f"The response is waiting, and is not lost. {reason}")
        if found := self._service.running(known.id) or self._service.find(known.id, known):
            return found
        raise not_found(known.id)


def not_found(response_id: str) -> NotFoundError:
    return NotFoundError(f"Response with id {response_id[:MAX_ID_CHARACTERS]!r} not found.")
