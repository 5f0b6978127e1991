"""The engine's loop body: the scheduler chooses a batch, the runner runs it, and the sequences take the outcomes."""

import logging
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.outputs import Outcome, Stats
from mlxglm.engine.runner import ModelRunner, Outcomes
from mlxglm.engine.scheduler import Batch, Limits, Scheduler
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import FileChangedError, MlxglmError, NonFiniteError, PeerError, ShutdownError
from mlxglm.loading.build import build_model, load_model
from mlxglm.loading.process import fit_to_free_memory, release_memory
from mlxglm.loading.sources import Sources
from mlxglm.ops.warm import Warmer
from mlxglm.plan.machine import this_machine
from mlxglm.plan.memory import Plan
from mlxglm.prompt_cache.cache import PromptCache
from mlxglm.settings import Settings

log = logging.getLogger(__name__)


class EngineCore:
    """Owns the model and the scheduler. Use it only on the thread that made it."""

    def __init__(
        self,
        location: Path | Sources,
        settings: Settings,
        tokenizer: ChatTokenizer,
        on_plan: Callable[[Sources, Plan], None] | None = None,
    ) -> None:
        """`on_plan` is called when the checkpoint has been checked, before its weights are read."""
        np.seterr(all="ignore")  # for this thread: NaN is reported once, as an error
        loaded = load_model(location, settings, on_plan=on_plan)
        self.plan, self.cluster, self.reader = loaded.plan, loaded.cluster, loaded.reader
        self.prompt_cache = PromptCache(loaded) if settings.prompt_cache != "off" else None
        self.runner = ModelRunner(loaded, tokenizer, self.prompt_cache)
        self.pool, self.scheduler = loaded.model.pool, Scheduler(Limits.of(loaded.plan))
        self._warmer = Warmer(enabled=settings.keep_warm)
        self.totals = Stats()  # A read that a batch shared counts once.
        self._sources, self._tokenizer, self._is_loaded = loaded.sources, tokenizer, True

    def unload(self) -> None:
        """Frees all but the KV caches that the disk does not have. No sequence may be running."""
        if self.prompt_cache and self.prompt_cache.disk:
            self.prompt_cache.disk.flush()  # Only then is it known whether the disk took them.
        if self._is_loaded:
            self._is_loaded = False
            del self.runner
            self.reader.close()
        self._sources.lock.release_files()
        self.pool.empty()
        release_memory(self.plan, this_machine())

    def reload(self, on_checked: Callable[[], None]) -> None:
        """Loads the same files under the same plan. If it raises, call `unload` to free what it has taken."""
        self._sources.reopen()
        fit_to_free_memory(self.pool, this_machine())
        on_checked()
        loaded = build_model(self._sources, self.pool)
        self.runner = ModelRunner(loaded, self._tokenizer, self.prompt_cache)
        self.reader, self._is_loaded = loaded.reader, True

    def step(self) -> list[Sequence]:
        """Runs one layer of a prefill or one decoding step. Returns the finished sequences that it let go of."""
        if self.cluster and self.cluster.link.failure:
            raise self.cluster.link.failure
        if self._is_loaded:
            self.pool.heed_pressure()
        if self.prompt_cache:
            self.prompt_cache.drop_deleted()
        released = self.scheduler.remove_finished()
        if not self._is_loaded:
            return released
        self._release(released)
        while preempted := self.scheduler.preempt():
            log.info("Request %d waits for memory, and will go on later.", preempted.id)
            self._release([preempted])
            self._apply({preempted: Outcome(stats=Stats(preemptions=1))})
        while admitted := self.scheduler.admit():
            self.totals.prompt_tokens += 0 if admitted.progress else admitted.stats.prompt_tokens
            self._apply(self._attempt(Batch({admitted: 0}, is_prefill=True), self._start)[0])
        if batch := self.scheduler.schedule():
            outcomes, seconds = self._attempt(batch, self.runner.run)
            complete = [sequence for sequence, outcome in outcomes.items() if outcome.computed is not None]
            self.scheduler.update(batch, seconds, complete)
            self._apply(outcomes)
            for sequence in complete if batch.is_prefill else ():
                self._try_saving(partial(self.runner.save, sequence))
        return released

    def close(self) -> None:
        if self._is_loaded:
            self._release(self.scheduler.remove_finished())  # After a failure, their work has yet to be saved.
        if self.prompt_cache:
            self.prompt_cache.memory.clear()
            self.prompt_cache.close()
        if self.cluster:
            self.cluster.stop()

    def _release(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._try_saving(partial(self.runner.release, sequence))

    def _start(self, batch: Batch) -> Outcomes:
        return {sequence: self.runner.start(sequence) for sequence in batch.tokens}

    def _attempt(self, batch: Batch, work: Callable[[Batch], Outcomes]) -> tuple[Outcomes, float]:
        """Returns the outcomes and the seconds taken, and charges the time and the reads to every sequence."""
        sequences, began, before = list(batch.tokens), time.perf_counter(), self.runner.loaded.model.counters
        try:
            with self._warmer:
                outcomes = work(batch)
        except PeerError:
            raise
        except FileChangedError as change:
            raise ShutdownError(str(change)) from None  # The weights in memory may no longer match those on disk.
        except Exception as error:
            self.scheduler.isolate(batch)
            outcomes = {sequences[0]: Outcome(error=error)} if len(sequences) == 1 else {}
            traceback.clear_frames(error.__traceback__)  # They hold the pass, and its room in the pool.
        seconds, used = time.perf_counter() - began, self.runner.loaded.model.counters - before
        cost = Stats(expert_hits=used.hits, expert_misses=used.misses, expert_bytes_read=used.bytes_read)
        cost.expert_skips = used.skips
        cost.prefill_seconds, cost.decode_seconds = (seconds, 0.0) if batch.is_prefill else (0.0, seconds)
        for stats in (self.totals, *(sequence.stats for sequence in sequences if not sequence.finished)):
            stats.add(cost)
        return outcomes, seconds

    def _apply(self, outcomes: Outcomes) -> None:
        for sequence, outcome in outcomes.items():
            if error := outcome.error:
                if not isinstance(error, MlxglmError):
                    log.error("Request %d failed.", sequence.id, exc_info=error)
                if isinstance(error, NonFiniteError):
                    for store in self.runner.loaded.stores:
                        store.clear()  # A read may have gone wrong without an error.
                error.__traceback__ = error.__context__ = error.__cause__ = None  # Their frames hold the model.
            self.totals.add(outcome.stats)
            sequence.apply(outcome)

    def _try_saving(self, save: Callable[[], None]) -> None:
        try:
            save()
        except Exception as error:
            log.warning("Could not save a prompt: %s", error)
