"""An engine whose sequences say what they are told to."""

import queue
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from mlxglm.engine.outputs import Outcome, Stats, Token
from mlxglm.engine.request import Sampling
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import BusyError
from mlxglm.plan.forecast import Range
from mlxglm.settings import Settings


class ScriptedSequence(Sequence):
    def __init__(self, number, request, tokenizer):
        super().__init__(number, request, ScriptedEngine.plan.context_length, tokenizer)
        self.asked, self.prompt = request, tokenizer.decode(request.prompt)
        self.stats.cached_tokens = 2
        self._max_tokens = 10**6  # Only the script ends it.

    def say(self, text):
        for token in self.tokenizer.encode(text):
            self.apply(Outcome(tokens=[Token(token)]))

    def finish(self, reason="stop", error=None):
        if not self.finished:
            self._finish(reason, error)
            self._notify()


class ScriptedEngine:
    """Says `output` and ends for `reason`. With None for `output`, a test drives the sequence from `next_job`."""

    backend, fingerprint, sampling = "scripted", "scripted", Sampling(top_p=0.95)
    is_loaded, first_token_forecast = True, {10: Range(10, 30), 1010: Range(110, 230)}
    is_idle, has_loaded = False, property(lambda self: self.is_loaded)
    location = Path("scripted")
    plan = SimpleNamespace(
        context_length=4096,
        context_note="",
        settings=Settings(),
        batch=1,
        mtp=False,
        expert_slots=400,
        limit_bytes=25 << 30,
        planned_bytes=23 << 30,
        items={"resident_weights": 12 << 30, "expert_slab": 8 << 30, "kv": 2 << 30, "mtp_kv": 0, "prefill": 1 << 30},
    )

    pool = SimpleNamespace(
        division=lambda: {"experts": 8 << 30, "kv": 1 << 30, "idle_kv": 1 << 30, "prefill": 1 << 30, "free": 0},
        slab=SimpleNamespace(expert_slots=400, allocated=9, freed=2),
    )

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.output, self.reason, self.room = "Hi.", "stop", 1000
        self.failure, self.problem, self.closed, self.stats = None, None, False, Stats()
        self.forgotten = []
        self.jobs, self._new_jobs = [], queue.SimpleQueue()

    def submit(self, *requests):
        if len(self.sequences()) + len(requests) > self.room:
            raise BusyError("The queue is full.")
        new = [ScriptedSequence(i, request, self.tokenizer) for i, request in enumerate(requests, len(self.jobs) + 1)]
        self.jobs += new
        for sequence in new:
            self._new_jobs.put(sequence)
            if self.output is not None:
                sequence.say(self.output)
                sequence.finish(self.reason)
        return new

    def forget(self, owners):
        self.forgotten += owners

    def next_job(self):
        return self._new_jobs.get(timeout=60)

    def sequences(self):
        return [sequence for sequence in self.jobs if not sequence.finished]

    def totals(self):
        return replace(self.stats)

    def close(self):
        self.closed = True
