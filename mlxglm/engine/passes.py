"""The two kinds of forward pass that the scheduler interleaves: over prompts, and one decoding step."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from mlxglm.engine.drafting import Drafter
from mlxglm.engine.events import Progress, Stats
from mlxglm.engine.job import Run
from mlxglm.model.glm import Glm
from mlxglm.model.sweep import Sweep
from mlxglm.model.tiling import Segment
from mlxglm.ops.host import to_host
from mlxglm.prompt_cache.cache import PromptCache

READS_A_WRITE = 32  # An unfinished prefill is saved once it has read this many times what saving would write.
SECONDS_A_WRITE = 60  # and no more often than this
WORTH_PAUSING_TOKENS = 64

# Ends a run: with the exception that failed it, or else because it is done or cancelled.
Retire = Callable[[Run, Exception | None], None]


@contextmanager
def metered(model: Glm, accounts: Sequence[Stats], *, decoding: bool) -> Iterator[None]:
    """Charge the time and the reads inside the block to each account."""
    began, before = time.perf_counter(), model.counters
    try:
        yield
    finally:
        seconds, used = time.perf_counter() - began, model.counters - before
        for stats in accounts:
            stats.expert_hits += used.hits
            stats.expert_misses += used.misses
            stats.expert_bytes_read += used.bytes_read
            stats.decode_seconds += seconds * decoding
            stats.prefill_seconds += seconds * (not decoding)


class Pass:
    """A sweep, and the run that each of its segments belongs to."""

    def __init__(self, runs: Sequence[Run], sweep: Sweep) -> None:
        self.sweep, self._layers = sweep, iter(sweep)
        self.segments: dict[Run, Segment] = dict(zip(runs, sweep.segments, strict=True))

    @property
    def done(self) -> bool:
        return self.sweep.layers_done == len(self.sweep.stack.layers)

    def advance(self) -> None:
        next(self._layers, None)

    def drop(self, run: Run) -> None:
        segment = self.segments.pop(run)
        if self.segments:
            self.sweep.drop(segment)


class Prefill(Pass):
    """One span of one long prompt, or several short prompts that share their reads."""

    def __init__(self, runs: Sequence[Run], sweep: Sweep, model: Glm, prefixes: PromptCache | None) -> None:
        super().__init__(runs, sweep)
        self._model, self._prefixes = model, prefixes
        self._began, self._first_layer = time.perf_counter(), sweep.layers_done
        self._unsaved_bytes, self._saved_at = 0, self._began
        self.service_seconds = 0.0  # the scheduler's account

    @property
    def tokens(self) -> int:
        return sum(segment.count for segment in self.segments.values())

    def advance(self) -> None:
        before = self._model.counters
        super().advance()
        self._unsaved_bytes += (self._model.counters - before).bytes_read
        self._report()
        c, layers_done = self._model.config, self.sweep.layers_done
        state_bytes = self.tokens * (
            4 * (c.hidden + c.index_topk) + layers_done * c.latent_dim * self._model.kv_dtype.size
        )
        due = time.perf_counter() >= self._saved_at + SECONDS_A_WRITE
        if due and self._unsaved_bytes >= READS_A_WRITE * state_bytes and not self.done:
            self._unsaved_bytes, self._saved_at = 0, time.perf_counter()
            for run in self.segments:
                self.pause(run, leaving=False)

    def pause(self, run: Run, *, leaving: bool) -> None:
        segment = self.segments[run]
        if self._prefixes and self.sweep.layers_done and segment.count >= WORTH_PAUSING_TOKENS:
            self._prefixes.pause(run.job.request.prompt, self.sweep, segment, keep_in_memory=leaving)

    def finish(self, retire: Retire) -> None:
        """Commit each run's span. One whose prompt is complete gets its first token, and starts to decode."""
        for run, states in zip(list(self.segments), self.sweep.finish(), strict=True):
            try:
                if run.cache.length + states.shape[0] == len(run.tokens):
                    run.extend(to_host(self._model.head(states[-1:])), [])
                    run.job.state = "decode"
                run.commit(states, self._model.mtp)
                run.update_mtp_cache(self._model.mtp)
                if self._prefixes:
                    self._prefixes.save(run.tokens, run.cache, pin=run.job.request.pin)
                    self._prefixes.forget_pause(run.job.request.prompt)
            except Exception as error:
                retire(run, error)
            else:
                if run.reason:
                    retire(run, None)

    def _report(self) -> None:
        """The time remaining goes by the clock, so it allows for the other requests that take turns."""
        layers, done = self._model.config.layers, self.sweep.layers_done
        seconds_per_layer = (time.perf_counter() - self._began) / max(1, done - self._first_layer)
        for run, segment in self.segments.items():
            cached = run.job.stats.cached_tokens
            left = len(run.tokens) - segment.start - segment.count * done / layers  # in tokens through every layer
            seconds_left = seconds_per_layer * layers * left / segment.count
            run.job.emit(Progress(max(0.0, 1 - left / (len(run.tokens) - cached)), seconds_left, cached))


def decode_step(model: Glm, drafter: Drafter, runs: Sequence[Run], totals: Stats, retire: Retire) -> None:
    """One pass verifies every run's last token and drafts, reading each expert once. If it raises, no run has moved."""
    began = time.perf_counter()
    drafts = dict(zip(runs, drafter.propose(runs), strict=True))
    verifying, before = time.perf_counter(), model.counters
    step = Pass(runs, model.begin([(run.cache, [run.tokens[-1], *drafts[run].tokens]) for run in runs]))
    while not step.done:
        for run in [run for run in step.segments if run.job.cancelled]:
            step.drop(run)
            retire(run, None)
        if not step.segments:
            return
        step.advance()
    states = step.sweep.finish()
    logits = to_host(model.head(mx.concatenate(states) if len(states) > 1 else states[0]))
    drafter.break_even.observe(model.counters - before, time.perf_counter() - verifying)

    outcomes = []
    for run, own in zip(step.segments, states, strict=True):
        rows, logits = np.split(logits, [own.shape[0]])
        try:
            used = run.extend(rows, drafts[run].tokens)
            run.commit(own[:used], model.mtp)
        except Exception as error:
            retire(run, error)
            continue
        for stats in (run.job.stats, totals):
            stats.drafted += len(drafts[run].tokens)
            stats.accepted += used - 1
        outcomes.append((drafts[run], run.tokens[-used:]))
        if run.reason:
            retire(run, None)
    drafter.observe(outcomes, time.perf_counter() - began)
