"""What is sent to one client: the events of a reply, or the whole of it."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Protocol

from mlxglm.api.adapter import Adapter, Events
from mlxglm.api.failure import Failure
from mlxglm.api.request import Json
from mlxglm.api.usage import Usage, timings_of, usage_of
from mlxglm.engine.follower import Follower
from mlxglm.engine.outputs import Progress
from mlxglm.engine.reply import Delta
from mlxglm.engine.sequence import Sequence
from mlxglm.server.watching import wait_for, watching


class Answer(Protocol):
    """Use up `updates`. Then `whole` is the answer for a client that does not stream."""

    def updates(self, idle_seconds: float) -> AsyncIterator[Progress | Events | None]:
        """Gives None whenever nothing has happened for `idle_seconds`."""

    def keep_alive(self) -> Events:
        """Events that change nothing."""

    def fail(self, failure: Failure) -> Events: ...

    def whole(self) -> Json: ...


class DirectAnswer:
    """An answer that goes straight from the sequences to their one client."""

    def __init__(self, adapter: Adapter, sequences: list[Sequence]) -> None:
        self._adapter, self._sequences = adapter, sequences

    async def updates(self, idle_seconds: float) -> AsyncIterator[Progress | Events | None]:
        yield self._adapter.start()
        followers = [Follower(sequence, index) for index, sequence in enumerate(self._sequences)]
        with watching(self._sequences) as changed:
            while True:
                for update in (update for follower in followers for update in follower.read()):
                    yield self._adapter.add(update) if isinstance(update, Delta) else update
                if all(follower.done for follower in followers):
                    yield self._adapter.end(self._usage())
                    return
                if not await wait_for(changed, idle_seconds):
                    yield None
                changed.clear()

    def keep_alive(self) -> Events:
        return self._adapter.keep_alive()

    def fail(self, failure: Failure) -> Events:
        return self._adapter.fail(failure)

    def whole(self) -> Json:
        return self._adapter.whole(self._usage())

    def _usage(self) -> Usage:
        return replace(usage_of(self._sequences), timings=timings_of(self._sequences[0]))
