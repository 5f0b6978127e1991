"""Continuous batching: requests join and leave between steps, and prompts take turns with decoding, layer by layer."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from mlxglm.engine.drafting import Drafter
from mlxglm.engine.events import Finished, Progress, Stats
from mlxglm.engine.job import Job, Run
from mlxglm.engine.passes import Prefill, decode_step, metered
from mlxglm.errors import MlxglmError, PeerError, ReadError
from mlxglm.loading.build import Loaded
from mlxglm.prompt_cache.cache import BLOCK_TOKENS, PromptCache, shared_length
from mlxglm.settings import Settings
from mlxglm.tiles import SPAN_TOKENS

log = logging.getLogger(__name__)

SHORT_PROMPT_TOKENS = 512  # Prompts up to this long share a pass; a longer one would hold the others up.


@contextmanager
def _optional(work: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("Could not %s: %s", work, error)


class Scheduler:
    """Runs on the engine's thread. `on_finished` gets each job that it started, exactly once."""

    def __init__(
        self, loaded: Loaded, settings: Settings, token_count: int, on_finished: Callable[[Job, Finished], None]
    ) -> None:
        self._model, self._batch, self._token_count = loaded.model, settings.batch, token_count
        self._on_finished = on_finished
        self._drafter = Drafter(loaded.model, settings)
        self.prefixes = PromptCache(loaded, settings) if settings.prompt_cache != "off" else None
        self.runs: list[Run] = []
        self.totals = Stats()
        self._prefills: list[Prefill] = []
        self._retired: dict[Run, Exception | None] = {}
        self._prefill_credit = 0.0  # seconds: decoding and prompts get equal time
        # A prefill that waits its turn holds only part of what the plan allows a token.
        self._span = min(SPAN_TOKENS, loaded.plan.context_length)
        self._prefill_room = self._span * 5 // 4

    def can_start(self, job: Job) -> bool:
        """Not while most of its prompt is being computed for another request: it will find that in the cache."""
        if len(self.runs) >= self._batch:
            return False
        prompt = job.request.prompt
        return not self.prefixes or not any(
            shared_length(run.tokens, prompt) - run.cache.length > max(BLOCK_TOKENS, len(prompt) // 2)
            for run in self.runs
            if run.job.state == "prefill"
        )

    def start(self, job: Job) -> None:
        run = Run(job, self._model.make_cache(len(job.request.prompt)), self._token_count)
        job.state = "prefill"
        self.runs.append(run)
        try:
            with metered(self._model, [job.stats, self.totals], decoding=False):
                if self.prefixes:
                    self.prefixes.restore(run.tokens, run.cache)
        except Exception as error:
            self._retire(run, error)
        job.stats.cached_tokens = run.cache.length
        self.totals.prompt_tokens += job.stats.prompt_tokens
        self.totals.cached_tokens += job.stats.cached_tokens
        job.emit(Progress(0.0, None, job.stats.cached_tokens))

    def step(self) -> None:
        """One layer of a prefill, or one decoding step."""
        self._drop_cancelled()
        self._begin_prefills()
        decoding = [run for run in self.runs if run.job.state == "decode" and run not in self._retired]
        began = time.perf_counter()
        if self._prefills and (not decoding or self._prefill_credit >= 0):
            self._advance(prefill := min(self._prefills, key=lambda prefill: prefill.service_seconds))
            seconds, owed = time.perf_counter() - began, prefill.service_seconds
            prefill.service_seconds += seconds
            for each in self._prefills:
                each.service_seconds -= owed  # Prefills share their time equally, and a new one starts level.
            self._prefill_credit = self._prefill_credit - seconds if decoding else 0.0
        elif decoding:
            self._decode([run for run in decoding if run.alone][:1] or decoding)
            self._prefill_credit = self._prefill_credit + time.perf_counter() - began if self._prefills else 0.0
        self._finish_retired()

    def _retire(self, run: Run, error: Exception | None) -> None:
        self._retired[run] = error

    def _drop_cancelled(self) -> None:
        for run in [run for run in self.runs if run.job.cancelled and run not in self._retired]:
            self._retire(run, None)
            for prefill in [prefill for prefill in self._prefills if run in prefill.segments]:
                with _optional("save an unfinished prefill"):
                    prefill.pause(run, leaving=True)  # for the retry of a client that timed out
                prefill.drop(run)
        self._prefills = [prefill for prefill in self._prefills if prefill.segments]
        self._finish_retired()

    def _begin_prefills(self) -> None:
        room = self._prefill_room - sum(prefill.tokens for prefill in self._prefills)
        busy = {run for prefill in self._prefills for run in prefill.segments}
        short: list[Run] = []
        for run in [run for run in self.runs if run.job.state == "prefill" and run not in busy]:
            count = min(len(run.tokens) - run.cache.length, self._span)
            if count > room:
                continue
            room -= count
            if count <= SHORT_PROMPT_TOKENS and not run.alone:
                short.append(run)
            else:
                self._begin([run])
        if short:
            self._begin(short)

    def _begin(self, runs: list[Run]) -> None:
        try:
            with metered(self._model, [self.totals, *(run.job.stats for run in runs)], decoding=False):
                for run in list(runs):
                    if self.prefixes and (sweep := self.prefixes.resume(run.tokens, run.cache)):
                        runs.remove(run)
                        self._prefills.append(Prefill([run], sweep, self._model, self.prefixes))
                if runs:
                    feeds = [(run.cache, run.tokens[run.cache.length :][: self._span]) for run in runs]
                    self._prefills.append(Prefill(runs, self._model.begin(feeds), self._model, self.prefixes))
        except Exception as error:
            self._blame(runs, error)

    def _advance(self, prefill: Prefill) -> None:
        runs = list(prefill.segments)
        try:
            with metered(self._model, [self.totals, *(run.job.stats for run in runs)], decoding=False):
                prefill.advance()
                if prefill.done:
                    prefill.finish(self._retire)
        except Exception as error:
            self._prefills.remove(prefill)
            self._blame(runs, error)
            return
        if prefill.done:
            self._prefills.remove(prefill)

    def _decode(self, runs: list[Run]) -> None:
        def retire(run: Run, error: Exception | None) -> None:
            self._retire(run, error)
            if run.job.cancelled:
                self._finish(run)  # without waiting for the rest of the step

        try:
            with metered(self._model, [self.totals, *(run.job.stats for run in runs)], decoding=True):
                decode_step(self._model, self._drafter, runs, self.totals, retire)
            runs[0].alone = False
        except Exception as error:
            self._blame([run for run in runs if run in self.runs], error)

    def _blame(self, runs: list[Run], error: Exception) -> None:
        """A fault fails only a request that meets it alone, so those that shared the pass each try again."""
        if isinstance(error, PeerError):
            raise error
        for run in runs:
            run.alone = True
        if len(runs) == 1:
            self._retire(runs[0], error)

    def _finish_retired(self) -> None:
        for run in list(self._retired):
            self._finish(run)

    def _finish(self, run: Run) -> None:
        job, error = run.job, self._retired.pop(run)
        self.runs.remove(run)
        if error and not isinstance(error, MlxglmError):
            log.error("Request %d failed.", job.id, exc_info=error)
        if error:
            error.__traceback__ = None  # Its frames hold the caches of the whole batch.
        self._on_finished(job, Finished("error" if error else run.reason or "cancelled", replace(job.stats), error))
        # A failed read leaves the committed rows sound. After a fault on the GPU, nothing says that they are.
        sound = error is None or isinstance(error, ReadError)
        if self.prefixes and sound and run.cache.length > job.stats.prompt_tokens:
            with _optional("cache a reply"):
                run.update_mtp_cache(self._model.mtp)
                self.prefixes.save(run.tokens, run.cache)
        run.cache.tables.clear()
