"""The engine's thread, which loads the model and owns all MLX work, and the door to it for other threads."""

import itertools
import logging
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Self

import mlx.core as mx

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.events import Event, Finished, Status
from mlxglm.engine.job import Job
from mlxglm.engine.request import Request, Sampling
from mlxglm.engine.scheduler import Scheduler
from mlxglm.errors import BusyError, MlxglmError, PeerError, RequestError
from mlxglm.formats.sampling_defaults import default_sampling
from mlxglm.loading.build import Loaded, load_model
from mlxglm.settings import Settings
from mlxglm.system.awake import Awake

log = logging.getLogger(__name__)

IDLE_POLL_SECONDS = 0.5


class Engine:
    """Any thread may call any method."""

    def __init__(self, location: Path, settings: Settings, tokenizer: ChatTokenizer) -> None:
        """Returns when the model is loaded."""
        self.sampling = Sampling(**default_sampling(location))
        self.failure: Exception | None = None  # once set, the engine can never serve again
        self._capacity = settings.batch + settings.max_queue
        self._jobs: dict[int, Job] = {}  # queued and running, in order of arrival
        self._changed = threading.Condition()  # guards `_jobs`, `_closing` and `failure`
        self._closing = False
        self._ids = itertools.count(1)
        # Otherwise one busy Python thread can delay each of a token's hundreds of evaluations by 5 ms.
        sys.setswitchinterval(0.0002)

        loading: Future[tuple[Loaded, Scheduler]] = Future()
        arguments = location, settings, tokenizer.size, loading
        self._thread = threading.Thread(target=self._main, args=arguments, name="mlxglm-engine", daemon=True)
        self._thread.start()
        loaded, scheduler = loading.result()
        self.plan, self.backend, self.mtp = loaded.plan, loaded.model.ops.name, loaded.plan.mtp
        self._vocab, self._totals = loaded.model.config.vocab, scheduler.totals
        self._disk = scheduler.prefixes.disk if scheduler.prefixes else None

    @property
    def saves_to_disk(self) -> bool:
        return self._disk is not None and self._disk.saving

    def submit(self, request: Request, emit: Callable[[Event], None]) -> Job:
        """`emit` is called on the engine's thread, and should only hand the event on."""
        self._check(request)
        room = self.plan.context_length - len(request.prompt)
        with self._changed:
            if self.failure:
                raise self.failure
            if self._closing:
                raise BusyError("The server is shutting down.")
            if sum(not job.cancelled for job in self._jobs.values()) >= self._capacity:
                raise BusyError(f"{self._capacity} requests are already running or waiting. Try again later.")
            max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
            job = Job(next(self._ids), request, emit, max_tokens)
            self._jobs[job.id] = job
            self._changed.notify()
        return job

    def events(self, request: Request) -> Generator[Event, None, None]:
        """Blocks for each event, the last of which is `Finished`. Closing the generator cancels the request."""
        queue: SimpleQueue[Event] = SimpleQueue()
        job = self.submit(request, queue.put)
        try:
            while not isinstance(event := queue.get(), Finished):
                yield event
            yield event
        finally:
            job.cancel()

    def status(self) -> Status:
        with self._changed:
            jobs = tuple(job.status() for job in self._jobs.values())
            generated = self._totals.generated_tokens + sum(job.stats.generated_tokens for job in jobs)
            return Status(jobs, replace(self._totals, generated_tokens=generated))

    def close(self) -> None:
        """Cancels every request, and returns when their work is in the prompt cache."""
        with self._changed:
            self._closing = True
            for job in self._jobs.values():
                job.cancel()
            self._changed.notify()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, request: Request) -> None:
        prompt, context = request.prompt, self.plan.context_length
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompt) >= context:
            raise RequestError(
                f"The prompt has {len(prompt)} tokens, which leaves no room for a reply in the context of {context}. "
                "Shorten it, or raise --context-length.",
                "prompt",
                "context_length_exceeded",
            )
        for name, ids in (("prompt", prompt), ("logit_bias", request.sampling.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < self._vocab:
                raise RequestError(f"Token ids must be from 0 to {self._vocab - 1}.", name)

    def _main(
        self, location: Path, settings: Settings, token_count: int, loading: "Future[tuple[Loaded, Scheduler]]"
    ) -> None:
        try:
            loaded = load_model(location, settings)
            scheduler = Scheduler(loaded, settings, min(token_count, loaded.model.config.vocab), self._finish)
        except BaseException as error:
            loading.set_exception(error)
            return
        loading.set_result((loaded, scheduler))
        awake = Awake()
        try:
            while (jobs := self._wait_for_work()) is not None:
                awake.set(bool(jobs or loaded.cluster))  # A rank that sleeps would end the whole ring.
                if loaded.cluster and loaded.cluster.link.failure:
                    raise loaded.cluster.link.failure
                for job in jobs:
                    if job.state == "queued" and job.cancelled:
                        self._finish(job, Finished("cancelled", job.stats))
                    elif job.state == "queued" and scheduler.can_start(job):
                        scheduler.start(job)
                scheduler.step()
        except Exception as error:
            self._fail(error)
        finally:
            awake.set(False)
            if scheduler.prefixes:
                scheduler.prefixes.close()
            if loaded.cluster:
                loaded.cluster.stop()
            mx.clear_streams()  # Left to the thread's own end, this would race with the exit of the process.

    def _wait_for_work(self) -> list[Job] | None:
        """The jobs, possibly none, or None when it is time to stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing, IDLE_POLL_SECONDS)
            jobs, closing = list(self._jobs.values()), self._closing
        return None if closing and not jobs else jobs

    def _finish(self, job: Job, event: Finished) -> None:
        with self._changed:
            del self._jobs[job.id]
            self._totals.generated_tokens += job.stats.generated_tokens
        job.emit(event)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, PeerError):
            log.exception("The engine has stopped.")
            error = MlxglmError(f"The engine has stopped: {error!r}. Start it again.")
        with self._changed:
            self.failure = error
            jobs = list(self._jobs.values())
        for job in jobs:
            self._finish(job, Finished("error", job.stats, error))
