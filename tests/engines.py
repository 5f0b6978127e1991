"""Engines on the fixtures, and requests for their cases."""

import threading
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from typing import NamedTuple

from mlxglm.chat import ChatTokenizer
from mlxglm.engine.engine import Engine
from mlxglm.engine.events import Finished, Token
from mlxglm.engine.request import Request, Sampling
from mlxglm.model.sweep import Sweep
from mlxglm.settings import Settings
from tests.expected import cases, certain_length
from tests.paths import CHECKPOINTS

GREEDY = Sampling(temperature=0)
WAIT_SECONDS = 240


@cache
def tokenizer():
    return ChatTokenizer(CHECKPOINTS["mini-g64"])


def engine_of(fixture="mini-g64", **settings):
    return Engine(CHECKPOINTS.get(fixture, fixture), Settings(**{"kv_dtype": "float32"} | settings), tokenizer())


def case_request(name, fixture="mini-g64", **changes):
    case = cases(fixture)[name]
    fields = {"max_tokens": case["max_new_tokens"], "sampling": GREEDY, "stop_ids": tokenizer().stop_ids}
    return Request(**{"prompt": case["prompt_ids"]} | fields | changes)


class Result(NamedTuple):
    ids: list
    finished: Finished
    events: list

    @property
    def stats(self):
        return self.finished.stats


class Pending:
    def __init__(self, engine, request, on_event=None):
        self._queue, self._on_event = SimpleQueue(), on_event
        self._submitted = threading.Event()
        self.job = engine.submit(request, self._receive)
        self._submitted.set()

    def _receive(self, event):
        self._submitted.wait()
        if self._on_event:
            self._on_event(self.job, event)
        self._queue.put(event)

    def result(self):
        events = [self._queue.get(timeout=WAIT_SECONDS)]
        while not isinstance(events[-1], Finished):
            events.append(self._queue.get(timeout=WAIT_SECONDS))
        return Result([event.id for event in events if isinstance(event, Token)], events[-1], events)


def run(engine, request, on_event=None):
    return Pending(engine, request, on_event).result()


def run_together(engine, requests):
    """All are in the queue before the engine looks at it."""
    with engine._changed:
        pending = [Pending(engine, request) for request in requests]
    return [each.result() for each in pending]


def assert_case(result, name, fixture="mini-g64"):
    case = cases(fixture)[name]
    certain = certain_length(case)
    assert result.ids[:certain] == case["output_ids"][:certain], name
    if certain > len(case["output_ids"]):
        assert result.finished.reason == "stop"


@contextmanager
def layer_log(monkeypatch):
    """(layer, rows) of every layer that any sweep computes."""
    log, iterate = [], Sweep.__iter__

    def logged(sweep):
        for done in iterate(sweep):
            log.append((sweep.stack.layers[done - 1].number, sweep.x.shape[0]))
            yield done

    with monkeypatch.context() as patch:
        patch.setattr(Sweep, "__iter__", logged)
        yield log
