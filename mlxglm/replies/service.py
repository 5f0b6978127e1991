"""Records the generations that an engine runs, and goes on with those that no process is running."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlxglm.engine.engine import Engine
from mlxglm.errors import BusyError, DamageError, EngineError, MlxglmError, RequestError, ShutdownError, StoreError
from mlxglm.replies.generations import DEATHS_TO_FAIL, DEATHS_TO_RUN_ALONE, Ending, Generation
from mlxglm.replies.recorder import Recorder, UnresumableError
from mlxglm.replies.store import GenerationStore, Unfinished

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25  # for what other processes have done to the store
TEND_SECONDS = 10.0  # between rounds of upkeep, and between tries to write to a disk that fails
VACUUM_RETRY_SECONDS = 600.0  # On a nearly full disk, each try fills it.
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 5.0, 600.0  # The pause doubles while a reply meets a fault and gains no token.
MAX_UNSAVED = 32  # ended replies that wait in memory for a disk that fails

_INTERRUPTED = Ending(
    "failed",
    "The server stopped before the reply was complete, and only background responses go on. Send the request again.",
)
_DEADLY = Ending("failed", f"mlxglm died {DEATHS_TO_FAIL} times at the same point of this reply, so it was given up.")
_DAMAGED = Ending("failed", "The stored request is damaged. Send it again.")


class _Pause(NamedTuple):
    """Why a background reply is not running, and when it is tried again."""

    reason: str
    seconds: float = math.inf
    until: float = math.inf


class ReplyService:
    """Thread-safe. It works on a thread of its own from `start` to `stop`."""

    def __init__(
        self, engine: Engine, store: GenerationStore, is_wanted: Callable[[Unfinished], bool] = lambda entry: True
    ) -> None:
        """It goes on only with the generations that `is_wanted` takes."""
        self.recorders: dict[str, Recorder] = {}  # of what runs here, and of what has ended and is not saved yet
        self.upkeep: list[Callable[[], None]] = []  # called every TEND_SECONDS
        self.on_let_go: list[Callable[[str], None]] = []  # called with the id of each that leaves `recorders`
        self.refusal: Exception | None = None  # why the process is stopping
        self._engine, self._store, self._is_wanted = engine, store, is_wanted
        self._pauses: dict[str, _Pause] = {}
        self._wake = threading.Event()
        self.wake = self._wake.set
        self._thread = threading.Thread(target=self._main, name="mlxglm-replies", daemon=True)
        self._full_at: int | None = None  # the number of sequences at which the engine last refused one
        self._is_failing = self._is_stopping = False
        self._warnings: set[str] = set()
        self._tend_at = self._vacuum_at = 0.0

    def start(self) -> None:
        self._take_turn()
        self._thread.start()

    def stop(self) -> None:
        """Returns when every token is in the store. Background replies go on at the next start."""
        self.refusal, self._is_stopping = self.refusal or ShutdownError("mlxglm is stopping."), True
        self.wake()
        self._thread.join()
        for recorder in list(self.recorders.values()):
            recorder.sequence.cancel(self.refusal)
        self._is_failing = False
        self._flush_all()

    def add(self, recorder: Recorder) -> None:
        """Flushes it from now on."""
        self.recorders[recorder.generation.id] = recorder
        recorder.sequence.watchers.append(self.wake)
        self.wake()

    def running(self, generation_id: str) -> Recorder | None:
        """Its recorder, after a look at whether another process has ended or deleted it."""
        if recorder := self.recorders.get(generation_id):
            self._flush(recorder)
        return recorder if recorder and not recorder.is_deleted else None

    def find(self, generation_id: str, known: Generation | None = None) -> Generation | None:
        """Its latest state, wherever it runs."""
        if recorder := self.running(generation_id):
            return recorder.generation
        self._fail_if_interrupted(generation_id)
        return self._store.load(generation_id, known)

    def cancel(self, generation_id: str) -> None:
        if recorder := self.recorders.get(generation_id):
            recorder.cancel()
            self._flush(recorder)
        if not (recorder and recorder.generation.ending):
            self._store.end(generation_id, Ending("cancelled"))

    def why_waiting(self, generation_id: str) -> str | None:
        """Why a background reply cannot go on for now."""
        entry = None if generation_id in self.recorders else self._store.unfinished(generation_id).get(generation_id)
        if not (entry and self._is_abandoned(entry)):
            return None
        pause = self._pauses.get(entry.id)
        return self._why_unresumable(entry) or (pause.reason if pause else None)

    def _main(self) -> None:
        while not self._is_stopping:
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            with self._warning():
                self._take_turn()

    def _take_turn(self) -> None:
        if is_due := time.monotonic() >= self._tend_at:
            self._tend_at, self._is_failing = time.monotonic() + TEND_SECONDS, False
        self._flush_all()
        with self._warning():
            if not self._is_failing:
                self._recover()
        if is_due and not self.refusal:
            for work in (*self.upkeep, self._vacuum):
                with self._warning():
                    work()

    @contextmanager
    def _warning(self) -> Iterator[None]:
        """Logs a fault once, so that it stops no other work. Only a fault of the whole disk puts off other writes."""
        try:
            yield
        except Exception as error:
            self._is_failing |= isinstance(error, StoreError) and not isinstance(error, DamageError)
            if str(error) in self._warnings:
                return
            self._warnings.add(str(error))
            if isinstance(error, StoreError):
                log.warning("%s Until then, replies are kept in memory.", error)
            else:
                log.error("Looking after the replies failed. %s", error, exc_info=not isinstance(error, MlxglmError))

    def _flush(self, recorder: Recorder) -> None:
        with self._warning():
            recorder.flush(write=not self._is_failing)

    def _flush_all(self) -> None:
        unsaved = 0
        for recorder in list(self.recorders.values()):
            self._flush(recorder)
        for recorder in reversed(list(self.recorders.values())):
            if recorder.is_over and (
                recorder.is_saved or recorder.is_deleted or (unsaved := unsaved + 1) > MAX_UNSAVED
            ):
                self._let_go(recorder)

    def _let_go(self, recorder: Recorder) -> None:
        generation, error = recorder.generation, recorder.error
        if recorder.is_deleted:  # Another process may have done so before the prompt cache had anything to delete.
            with self._warning():
                self._engine.forget([generation.id])
        elif error and not generation.ending:
            seconds = math.inf if isinstance(error, UnresumableError) else FIRST_RETRY_SECONDS
            if (last := self._pauses.get(generation.id)) and not recorder.sequence.new_tokens:
                seconds = max(seconds, min(2 * last.seconds, MAX_RETRY_SECONDS))
            self._pauses[generation.id] = _Pause(str(error), seconds, time.monotonic() + seconds)
            if not (self.refusal or self._engine.failure):
                log.warning("A reply has to wait. %s", error)
            with self._warning():
                self._store.release(generation.id, is_death=isinstance(self._engine.failure, EngineError))
        elif generation.background and not generation.conversation and generation.ending:
            counts = generation.prompt_tokens, generation.cached_tokens, generation.generated_tokens
            log.info("Background response %s, %d tokens in (%d cached), %d out", generation.ending.reason, *counts)
        del self.recorders[generation.id]
        for hook in self.on_let_go:
            with self._warning():
                hook(generation.id)

    def _vacuum(self) -> None:
        if time.monotonic() >= self._vacuum_at and not self.recorders:
            self._vacuum_at = time.monotonic() + VACUUM_RETRY_SECONDS
            if self._store.vacuum_if_idle():
                self._vacuum_at = 0.0

    def _recover(self) -> None:
        """Goes on with the replies that no process is running, as far as it can. The rest wait in the store."""
        unfinished = self._store.unfinished()
        self._pauses = {key: pause for key, pause in self._pauses.items() if key in unfinished}
        if self._full_at is not None and len(self._engine.sequences()) < max(1, self._full_at):
            self._full_at = None
        for entry in filter(self._is_abandoned, unfinished.values()):
            with self._warning():
                if self._is_failing:
                    return
                if not entry.background:
                    self._fail_if_interrupted(entry.id)
                elif entry.attempts >= DEATHS_TO_FAIL:
                    self._store.end(entry.id, _DEADLY)
                elif self._is_due(entry):
                    self._resume(entry.id)

    def _fail_if_interrupted(self, generation_id: str) -> None:
        entry = self._store.unfinished(generation_id).get(generation_id)
        if entry and not entry.background and self._is_abandoned(entry):
            self._store.end(generation_id, _INTERRUPTED)

    def _is_abandoned(self, entry: Unfinished) -> bool:
        is_stopping = self.refusal or self._engine.failure
        return entry.is_free and entry.id not in self.recorders and not is_stopping and self._is_wanted(entry)

    def _is_due(self, entry: Unfinished) -> bool:
        if entry.attempts >= DEATHS_TO_RUN_ALONE:  # Such suspects take turns, so that a death shows which is to blame.
            others = [recorder.generation.attempts for recorder in list(self.recorders.values())]
            if not self._engine.has_loaded or max(others, default=0) > DEATHS_TO_RUN_ALONE:
                return False
        pause = self._pauses.get(entry.id)
        is_paused = self._full_at is not None or (pause is not None and time.monotonic() < pause.until)
        return not is_paused and not self._why_unresumable(entry)

    def _why_unresumable(self, entry: Unfinished) -> str | None:
        if entry.fingerprint != self._engine.fingerprint:
            return "mlxglm now runs another model. Start it with the model that began the reply."
        if entry.tokens > (context := self._engine.plan.context_length):
            return (
                f"The prompt and the reply so far have {entry.tokens:,} tokens, but the context is now {context:,}. "
                "Raise --context-length."
            )
        return None

    def _resume(self, generation_id: str) -> None:
        if (generation := self._store.claim(generation_id)) is None:
            return
        if generation.request is None:
            self._store.end(generation_id, _DAMAGED)
            return
        try:
            (sequence,) = self._engine.submit(generation.resumed())
            self.add(Recorder(generation, sequence, self._store))
        except BusyError:
            self._full_at = len(self._engine.sequences())
        except RequestError as error:  # The process that began it took it, so a setting has changed.
            self._pauses[generation_id] = _Pause(str(error))
        finally:
            if generation_id not in self.recorders:
                self._store.release(generation_id)
