"""Records a running sequence as a generation."""

import logging
from collections.abc import Callable
from dataclasses import replace

from mlxglm.engine.faults import is_transient
from mlxglm.engine.follower import Follower
from mlxglm.engine.outputs import Progress
from mlxglm.engine.reply import Delta
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import MlxglmError, RequestError
from mlxglm.replies.generations import Ending, Generation, Step
from mlxglm.replies.store import GenerationStore

log = logging.getLogger(__name__)

_DECODED_DIFFERENTLY = "The reply's tokens now give other text: the tokenizer or mlxglm has changed since it began."


class UnresumableError(MlxglmError):
    """The reply began under other settings, and cannot go on under this process's."""


class CancelledError(MlxglmError):
    """A user cancelled the reply, or its client left."""


class Recorder:
    """Thread-safe. `generation` shows a token only after the try to write it, so a kill loses none that was seen."""

    def __init__(
        self,
        generation: Generation,
        sequence: Sequence,
        store: GenerationStore,
        insert: Callable[[Generation], None] | None = None,
    ) -> None:
        """`insert` makes the first write of a generation that is not in the store yet."""
        self.generation, self.sequence, self.insert = generation, sequence, insert
        self.error: Exception | None = None  # why it failed, or why it stopped without an ending
        self.is_saved = insert is None  # The store has all of `generation`.
        self.is_deleted = False
        self.flushes = 0
        self.watchers: list[Callable[[], None]] = []  # called after each flush that changed anything
        self._store, self._follower = store, Follower(sequence, with_echo=False)
        self._scores = sum(step.kind == "score" for step in generation.steps)
        self._decoded = 0  # deltas, of which a resumed reply has the first ones as steps already

    @property
    def is_over(self) -> bool:
        return bool(self.generation.ending or self.error)

    def cancel(self) -> None:
        self.sequence.cancel(CancelledError())

    def flush(self, *, write: bool = True) -> None:
        """Writes what is new, and notices if another process has ended or deleted the generation.

        After a `StoreError` the reply goes on in memory, and a later flush catches up.
        """
        with self._store.database.lock:
            newer, error = (self.generation, self.error) if self.is_over else self._read()
            self.is_saved &= newer is self.generation
            try:
                if write and not self.is_deleted:
                    newer = self._write(newer)
            finally:
                has_changed = newer is not self.generation or error is not self.error or not self.flushes
                self.generation, self.error, self.flushes = newer, error, self.flushes + 1
                # A reply in the foreground goes on when it is deleted, since it still has its client.
                if self.is_over or (self.is_deleted and newer.background):
                    self.cancel()
                for watcher in list(self.watchers) if has_changed else ():
                    watcher()

    def _write(self, generation: Generation) -> Generation:
        if self.insert:
            self.insert(generation)
            self.insert = None
        elif not self.is_saved or not (generation.ending or self._store.unfinished(generation.id)):
            stored = self._store.save(generation)
            self.is_deleted, generation = stored is None, stored or generation
        self.is_saved = True
        return generation

    def _read(self) -> tuple[Generation, Exception | None]:
        """The generation with what the sequence has added, and the error that stopped it."""
        generation, sequence = self.generation, self.sequence
        steps: list[Step] = []
        ending, error = None, None
        try:
            for update in self._follower.read():
                if isinstance(update, Delta):
                    steps += self._new_step(update)
                    ending = update.finish_reason and Ending("finished")
        except CancelledError:
            ending = Ending("cancelled")
        except Exception as raised:
            error = raised
            ending = None if generation.background and is_transient(error) else self._failure(error)
        scores = sequence.scores[self._scores :]  # after the tokens, since they are whole once the log begins
        self._scores += len(scores)
        steps[:0] = [Step(token, kind="score") for token in scores]
        best, latest = generation.progress, Progress(1.0, 0.0, 0) if sequence.log else sequence.progress
        if latest and (best is None or latest.fraction > best.fraction):
            cached_tokens = (best or sequence.stats).cached_tokens
            generation = replace(generation, progress=replace(latest, cached_tokens=cached_tokens))
        if steps or generation is not self.generation:
            generation = replace(generation, steps=(*generation.steps, *steps), attempts=1)
        if ending:
            ending = replace(ending, stats=replace(sequence.stats), tokens_per_second=sequence.tokens_per_second)
            generation = replace(generation, ending=ending)
        return generation, error

    def _new_step(self, delta: Delta) -> list[Step]:
        """The delta's step, unless it is known from an earlier run."""
        position, self._decoded = self._decoded, self._decoded + 1
        if position < len(self.sequence.log):
            step = Step(self.sequence.log[position], delta.reply, delta.finish_reason)
        else:
            step = Step(self.sequence.stop_token, delta.reply, delta.finish_reason, "last")
        if delta.finish_reason == "length" and self.generation.background:
            self._require_room()
        if self._scores + position >= len(self.generation.steps):
            return [step]
        if (known := self.generation.steps[self._scores + position]).reply and known != step:
            raise UnresumableError(_DECODED_DIFFERENTLY)
        return []

    def _require_room(self) -> None:
        """A resumed reply must not end early because the context is now shorter."""
        if (request := self.generation.request) and request.max_tokens:
            needed, context = len(request.prompt) + request.max_tokens, self.sequence.max_length
            if context < needed:
                raise UnresumableError(
                    f"The reply has filled the context of {context:,} tokens, and it began with room for "
                    f"{needed:,}. Raise --context-length."
                )

    def _failure(self, error: Exception) -> Ending:
        if isinstance(error, MlxglmError):
            return Ending("failed", str(error), is_invalid=isinstance(error, RequestError))
        if self.generation.background:  # Any other has a caller, who reports it.
            log.error("A reply failed unexpectedly.", exc_info=error)
        return Ending("failed", f"mlxglm failed with {type(error).__name__}. Its log has the details.")
