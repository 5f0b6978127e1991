"""An engine that says what it is told to."""

import queue
from types import SimpleNamespace

from mlxglm.engine.events import Finished, JobStatus, Stats, Status, Token
from mlxglm.engine.request import Sampling
from mlxglm.errors import BusyError


class ScriptedJob:
    def __init__(self, request, emit, tokenizer):
        self.request, self.emit, self._tokenizer = request, emit, tokenizer
        self.prompt = tokenizer.decode(request.prompt)
        self.reason = None

    def say(self, text):
        for token in self._tokenizer.encode(text):
            self.emit(Token(token))

    def finish(self, reason="stop", error=None):
        if self.reason is None:
            self.reason = reason
            self.emit(Finished(reason, Stats(prompt_tokens=len(self.request.prompt), cached_tokens=2), error))

    def cancel(self):
        self.finish("cancelled")


class ScriptedEngine:
    """Says `output` and ends for `reason`. With None for `output`, a test drives the job from `next_job` itself."""

    backend, mtp, sampling = "scripted", False, Sampling(top_p=0.95)
    plan = SimpleNamespace(
        context_length=4096,
        batch=1,
        expert_slots=400,
        limit_bytes=25 << 30,
        planned_bytes=23 << 30,
        items={"resident_weights": 12 << 30, "expert_slab": 8 << 30, "kv": 2 << 30, "mtp_kv": 0, "prefill": 1 << 30},
    )

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.output, self.reason, self.room = "Hi.", "stop", 1000
        self.failure, self.closed, self.totals = None, False, Stats()
        self.jobs, self._new_jobs = [], queue.SimpleQueue()

    def submit(self, request, emit):
        if len(self.jobs) >= self.room:
            raise BusyError("The queue is full.")
        job = ScriptedJob(request, emit, self._tokenizer)
        self.jobs.append(job)
        self._new_jobs.put(job)
        if self.output is not None:
            job.say(self.output)
            job.finish(self.reason)
        return job

    def next_job(self):
        return self._new_jobs.get(timeout=60)

    def status(self):
        jobs = (JobStatus(i, "decode", None, Stats()) for i, job in enumerate(self.jobs) if job.reason is None)
        return Status(tuple(jobs), self.totals)

    def close(self):
        self.closed = True
