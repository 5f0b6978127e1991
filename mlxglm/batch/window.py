"""The requests in flight. A window keeps the engine's queue full, and the engine chooses what runs."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

from mlxglm.api.fields import MAX_SEQUENCES
from mlxglm.batch.adapter import BatchAdapter
from mlxglm.batch.errors import BatchError, CrashError
from mlxglm.batch.input import Entry
from mlxglm.batch.ledger import Ledger
from mlxglm.batch.status import ShowStatus
from mlxglm.engine.engine import Engine
from mlxglm.engine.faults import is_transient
from mlxglm.engine.request import Request
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import EngineError, PeerError, ReadError, RequestError, StoreError
from mlxglm.replies.generations import DEATHS_TO_FAIL, DEATHS_TO_RUN_ALONE
from mlxglm.settings import Settings

log = logging.getLogger(__name__)

SEQUENCES_PER_SLOT = 2  # one that runs, and one that is ready for its batch slot
MAX_PROMPT_TOKENS = 1 << 20  # of all sequences in flight, give or take one request's
TICK_SECONDS = 1.0  # between reports, while no sequence changes


def batch_settings(settings: Settings) -> Settings:
    """The settings for an engine that a window feeds. The last request to enter may overfill it by its choices."""
    return replace(settings, throughput=True, max_queue=(SEQUENCES_PER_SLOT - 1) * settings.batch + MAX_SEQUENCES)


@dataclass(eq=False)
class BatchItem:
    """One line of the input. Its text is read again when it is needed."""

    entry: Entry
    requests: list[Request]  # one for each choice
    sequences: list[Sequence] = field(default_factory=list)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    @property
    def error(self) -> Exception | None:
        return next((sequence.error for sequence in self.sequences if sequence.finished and sequence.error), None)

    @property
    def is_complete(self) -> bool:
        return all(sequence.finished and sequence.finish_reason in ("stop", "length") for sequence in self.sequences)


class Window:
    """A request that fails is tried again alone. It is to blame only if it fails again and a test request does not."""

    def __init__(self, engine: Engine, slots: int, ledger: Ledger, adapter: BatchAdapter, show: ShowStatus) -> None:
        self._engine, self._ledger, self._adapter, self._show = engine, ledger, adapter, show
        self._max_sequences = SEQUENCES_PER_SLOT * slots
        self._items: list[BatchItem] = []
        self._failed: list[tuple[Entry, Exception]] = []  # to be tried again
        self._suspects: list[Entry] = []  # of having killed the process
        self._unanswered: list[str] = []  # a message for each request that is left for the next run
        self._changed = threading.Event()
        self._began = 0.0

    def run(self, entries: Iterator[Entry]) -> None:
        """Answers the entries. However it ends, the engine is left idle, and the journal has every token it can."""
        self._began = time.monotonic() - self._ledger.status.seconds
        self._failed, self._suspects, self._unanswered = [], [], []
        try:
            while self._refill(entries) or self._items or self._failed:
                if self._items:
                    self._tick()
                elif self._failed:
                    self._run_alone(self._failed.pop(0)[0])
            for entry in sorted(self._suspects, key=self._deaths):
                self._run_alone(entry)
        finally:
            self._abandon()
        if self._unanswered:
            raise BatchError(f"{self._unanswered[0]} Requests left for the next run: {len(self._unanswered):,}.")

    def _tick(self) -> None:
        self._changed.wait(TICK_SECONDS)
        self._changed.clear()
        self._collect()
        status, sequences = self._ledger.status, [sequence for item in self._items for sequence in item.sequences]
        status.seconds, status.tokens = time.monotonic() - self._began, self._engine.totals().generated_tokens
        status.tokens_in_flight = sum(len(sequence.log) for sequence in sequences)
        status.prefilled = fmean([s.progress.fraction for s in sequences if s.progress and not s.log] or [0.0])
        self._show(status)

    def _refill(self, entries: Iterator[Entry]) -> bool:
        """Submits all that fits in one call, so that their prompts can share a sweep. Returns whether any did."""
        sequences = sum(len(item.requests) for item in self._items)
        tokens, new = sum(item.prompt_tokens for item in self._items), []
        while sequences < self._max_sequences and tokens < MAX_PROMPT_TOKENS:
            if len(self._failed) >= self._max_sequences or (entry := next(entries, None)) is None:
                break
            if self._deaths(entry) >= DEATHS_TO_RUN_ALONE:
                self._suspects.append(entry)
            elif item := self._prepare(entry):
                new.append(item)
                sequences, tokens = sequences + len(item.requests), tokens + item.prompt_tokens
        if new:
            self._submit(new)
        return bool(new)

    def _prepare(self, entry: Entry) -> BatchItem | None:
        """None for a request that is invalid. It gets its error line now if the check found it so too."""
        ledger, engine = self._ledger, self._engine
        line = ledger.source.read(entry)
        if begun := ledger.journal.begun(entry.digest):
            return BatchItem(entry, begun.resumed())
        try:
            requests = self._adapter.requests(line, engine.sampling, engine.plan.context_length)
        except RequestError as error:
            if entry.token_limit is None:
                ledger.refuse(entry, error)
            else:
                self._failed.append((entry, error))
            return None
        return BatchItem(entry, requests)

    def _submit(self, items: list[BatchItem]) -> None:
        journal = self._ledger.journal
        requests = journal.begin([(self._ledger.id_for(item.entry), item.requests) for item in items])
        self._items += items
        try:
            sequences = iter(self._engine.submit(*requests))
        except RequestError as error:  # The engine took none of them, and does not say which it refuses.
            for item in items:
                self._let_go(item)
                if len(items) == 1:
                    self._ledger.refuse(item.entry, error)
                else:
                    self._submit([item])
            return
        for item in items:
            item.sequences = [next(sequences) for _ in item.requests]
            journal.follow(item.entry.digest, item.sequences)
            for sequence in item.sequences:
                sequence.watchers.append(self._changed.set)
        self._changed.set()  # A sequence may have finished before it was watched.

    def _collect(self) -> None:
        """Saves the new tokens, and writes the results that are ready. Raises a failure that no request can escape."""
        ledger = self._ledger
        complete = [item for item in self._items if item.is_complete]
        ledger.journal.flush()
        for item in complete:
            line = ledger.source.read(item.entry)
            self._let_go(item)
            try:
                ledger.record(item.entry, line, 200, self._adapter.answer(line, item.sequences))
            except RequestError as crash:
                ledger.refuse(item.entry, crash)
            ledger.status.replies += 1
        for item in list(self._items):
            if isinstance(error := item.error, PeerError):
                raise error
            if error and (isinstance(error, ReadError) or self._engine.failure):
                raise BatchError(self._describe(item.entry, error))
            if error:
                self._let_go(item)
                self._failed.append((item.entry, error))

    def _run_alone(self, entry: Entry) -> None:
        self._test_engine()
        if (deaths := self._deaths(entry)) >= DEATHS_TO_FAIL:
            self._ledger.refuse(entry, CrashError(f"the process died {deaths} times at the same point of it"))
            return
        earlier = len(self._failed)
        if item := self._prepare(entry):
            self._submit([item])
        while self._items:
            self._tick()
        if len(self._failed) == earlier:
            return
        _, error = self._failed.pop()
        self._test_engine()
        if is_transient(error):
            self._unanswered.append(self._describe(entry, error))
        else:
            self._ledger.refuse(entry, error if isinstance(error, RequestError) else CrashError(repr(error)))

    def _test_engine(self) -> None:
        """Raises unless the idle engine can prefill and decode."""
        (sequence,) = self._engine.submit(Request(self._engine.tokenizer.encode("Hi"), max_tokens=2))
        sequence.watchers.append(self._changed.set)
        while not sequence.finished:
            self._tick()
        if isinstance(error := sequence.error, PeerError):
            raise error
        if error:
            raise BatchError(f"The engine fails even on a test request: {str(error) or repr(error)}")

    def _deaths(self, entry: Entry) -> int:
        return self._ledger.journal.deaths(entry.digest)

    def _describe(self, entry: Entry, error: Exception) -> str:
        cause = (str(error) or repr(error)).removesuffix(".")
        return f"The engine failed on line {entry.number} of {self._ledger.source.path}: {cause}."

    def _let_go(self, item: BatchItem) -> None:
        self._items.remove(item)
        for sequence in item.sequences:
            sequence.cancel()
        self._ledger.journal.let_go(item.entry.digest, is_death=isinstance(self._engine.failure, EngineError))

    def _abandon(self) -> None:
        for item in list(self._items):
            with suppress(StoreError):  # On a full disk the file stays as it was after the last step that it took.
                self._let_go(item)
        with suppress(StoreError):
            self._ledger.journal.flush()
