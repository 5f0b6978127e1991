"""Timing a prefill and plain decoding, and splitting a token's time by where it goes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxglm.experts.work import Counters
from mlxglm.model.cache import KVCache
from mlxglm.model.glm import Glm
from mlxglm.model.layer import Layer
from mlxglm.ops.host import to_host


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float
    counters: Counters

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def time_passes(model: Glm, cache: KVCache, passes: Sequence[Sequence[int]]) -> Timing:
    """Feed each list of tokens in one pass, and compute the last one's logits, as generating would."""
    began, before = time.perf_counter(), model.counters
    for tokens in passes:
        to_host(model.head(model.states(tokens, cache)[-1:]))
    return Timing(sum(map(len, passes)), time.perf_counter() - began, model.counters - before)


def split_token_time(model: Glm, cache: KVCache, tokens: Sequence[int]) -> dict[str, float]:
    """Seconds a token. This adds a synchronisation to each layer, so it is not the run to take a speed from.

    `experts` includes routers and unrouted MLPs. `host` is the rest: the embedding and the head, and on a GPU the
    building of the attention's graph.
    """
    seconds = {"attention": 0.0, "experts": 0.0}
    with _stopwatches(model.stack.layers, seconds, lazy=model.ops.name != "cpu"):
        timing = time_passes(model, cache, [[token] for token in tokens])
    wait, host = timing.counters.wait_seconds, timing.seconds - sum(seconds.values())
    split = {"read_wait": wait, "experts": seconds["experts"] - wait, "attention": seconds["attention"], "host": host}
    return {name: total / len(tokens) for name, total in split.items()}


@contextmanager
def _stopwatches(layers: Sequence[Layer], seconds: dict[str, float], *, lazy: bool) -> Iterator[None]:
    def timed(name: str, half: Any) -> Any:
        def run(*arguments: Any) -> mx.array:
            began = time.perf_counter()
            x: mx.array = half(*arguments)
            if lazy and name == "attention":
                began = time.perf_counter()
            mx.eval(x)
            seconds[name] += time.perf_counter() - began
            return x

        return run

    for layer in layers:
        vars(layer).update(attend=timed("attention", layer.attend), feed_forward=timed("experts", layer.feed_forward))
    try:
        yield
    finally:
        for layer in layers:
            del layer.attend, layer.feed_forward
