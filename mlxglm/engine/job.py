"""One request inside the engine."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxglm.engine.events import Event, JobStatus, Progress, Stats
from mlxglm.engine.lookup import PromptLookup
from mlxglm.engine.request import Request
from mlxglm.engine.sampler import Sampler
from mlxglm.model.cache import KVCache
from mlxglm.model.mtp import MtpHead

log = logging.getLogger(__name__)


class Job:
    """Other threads may use `id`, `cancel` and `status`. The rest belongs to the engine's thread."""

    def __init__(self, id: int, request: Request, emit: Callable[[Event], None], max_tokens: int) -> None:
        self.id, self.request, self.max_tokens, self._emit = id, request, max_tokens, emit
        self.cancelled = False
        self.state: Literal["queued", "prefill", "decode"] = "queued"
        self.progress: Progress | None = None
        self.stats = Stats(prompt_tokens=len(request.prompt))

    def cancel(self) -> None:
        self.cancelled = True

    def status(self) -> JobStatus:
        return JobStatus(self.id, self.state, self.progress, replace(self.stats))

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress):
            self.progress = event
        try:
            self._emit(event)
        except Exception:
            log.exception("Request %d has no listener any more.", self.id)
            self.cancelled = True


class Run:
    """A job that has left the queue. While it decodes, the cache holds all of `tokens` but the last."""

    def __init__(self, job: Job, cache: KVCache, token_count: int) -> None:
        self.job, self.cache = job, cache
        self.tokens = list(job.request.prompt)  # then the generated ones, a final stop token included
        self.sampler = Sampler(job.request, token_count)
        self.lookup = PromptLookup(self.tokens)
        self.reason: Literal["stop", "length"] | None = None
        self.alone = False  # It shared a pass that failed, so it tries the next one by itself.
        self.last_state: mx.array | None = None  # the main model's, at the last cached position
        self._unremembered: list[mx.array] = []  # the states of the last cached positions that the MTP cache lacks

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self.job.max_tokens - self.job.stats.generated_tokens

    def extend(self, logits: NDArray[np.float32], drafts: list[int]) -> int:
        """Sample from each row in turn, for as long as the drafts foresaw the samples. Returns the rows used.

        So a draft is accepted with exactly the probability that the model gives it, and otherwise replaced by a
        sample of the other tokens.
        """
        job = self.job
        for used, row in enumerate(logits, 1):
            token = self.sampler.choose(row)
            self.tokens.append(token.id)
            if self.room and token.id in job.request.stop_ids:
                self.reason = "stop"
                break
            if self.room:
                job.stats.generated_tokens += 1
                job.emit(token)
            if not self.room:
                self.reason = "length"
            if self.reason or used > len(drafts) or token.id != drafts[used - 1]:
                break
        return used

    def commit(self, states: mx.array, mtp: MtpHead | None) -> None:
        """Keep the cache rows that gave `states`. Rows of rejected drafts lie beyond them, and are overwritten."""
        self.cache.length += states.shape[0]
        if mtp:
            self.last_state = mx.array(states[-1:])  # a copy, or it would keep a whole prompt's states alive
            mx.eval(self.last_state)
            self._unremembered.append(states)
            if len(self._unremembered) >= 32:
                self.update_mtp_cache(mtp)

    def update_mtp_cache(self, mtp: MtpHead | None) -> None:
        """Put off until the head runs or the cache is saved, so that an unused head costs almost nothing."""
        if mtp and (pending := self._unremembered):
            states, end = mx.concatenate(pending) if len(pending) > 1 else pending[0], self.cache.length
            start = end - states.shape[0]
            mtp.remember(self.cache, start, self.tokens[start + 1 : end + 1], states)
            pending.clear()
