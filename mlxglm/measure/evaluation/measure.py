"""The teacher-forced sweep. Exact routing and each threshold ride through it as sequences of their own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import NonFiniteError
from mlxglm.loading.build import Loaded
from mlxglm.measure.evaluation.baseline import TOP_TOKENS, Baseline
from mlxglm.measure.evaluation.replay import Tally, replaying
from mlxglm.measure.evaluation.text import OPENING_TOKENS, ScoredText
from mlxglm.model.glm import Glm
from mlxglm.model.scoring import SCORING_ROWS, Floats, logprob_tiles, top_ids
from mlxglm.model.sweep import Sweep
from mlxglm.model.tiling import Segment


def kl_divergence(log_p: Floats, log_q: Floats) -> float:
    """KL(p || q) in nats. It sums p log(p/q) - p + q, whose terms are never negative, so rounding does not add up."""
    p, q = np.exp(log_p, dtype=np.float64), np.exp(log_q, dtype=np.float64)
    return max(0.0, float((p * np.subtract(log_p, log_q, dtype=np.float64) - p + q).sum()))


def coarsened(logprobs: Floats, ids: NDArray[np.integer]) -> Floats:
    """The log-probabilities of `ids`, and last that of all other tokens together.

    Merging outcomes can only lower a KL divergence, so the one between two of these is a lower bound.
    """
    rest = np.delete(logprobs, ids)
    return np.append(logprobs[ids], rest.max() + np.log(np.exp(rest - rest.max()).sum()))


@dataclass
class Comparison:
    """For each token so far, the KL divergence from a reference, and whether both have the same likeliest token."""

    kls: list[float] = field(default_factory=list)
    agreements: list[bool] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        """The fields that a report's `Row` and `Against` share."""
        kls = self.kls
        return {
            "kl": np.mean(kls),
            "kl_standard_error": np.std(kls, ddof=1) / np.sqrt(len(kls)) if len(kls) > 1 else 0.0,
            "kl_p99": np.percentile(kls, 99),
            "top1": np.mean(self.agreements),
        }


@dataclass
class ThresholdTrial:
    """One threshold's sequence."""

    tally: Tally
    logprobs: list[float] = field(default_factory=list)  # of the text's own tokens
    from_exact: Comparison = field(default_factory=Comparison)

    @property
    def perplexity(self) -> float:
        return float(np.exp(-np.mean(self.logprobs)))


@dataclass
class Measurement:
    trials: dict[float, ThresholdTrial]  # by threshold. The first is 0, which is exact routing.
    baseline: Baseline | None
    from_baseline: Comparison = field(default_factory=Comparison)  # of exact routing, as are the next two
    top_ids: list[NDArray[np.intp]] = field(default_factory=list)
    top_logprobs: list[Floats] = field(default_factory=list)

    def add(self, model: Glm, states: Sequence[mx.array], targets: Sequence[int]) -> None:
        """Scores the next tokens, at most one tile of them. `states` has each trial's rows."""
        (exact,) = logprob_tiles(model, states[0])
        for row in exact:
            self._add_exact(row)
        for trial, own in zip(self.trials.values(), states, strict=True):
            tile = exact if own is states[0] else next(logprob_tiles(model, own))
            for p, q, target in zip(exact, tile, targets, strict=True):
                trial.logprobs.append(float(q[target]))
                trial.from_exact.kls.append(0.0 if tile is exact else kl_divergence(p, q))
                trial.from_exact.agreements.append(bool(p.argmax() == q.argmax()))

    def _add_exact(self, row: Floats) -> None:
        place, best = len(self.top_ids), top_ids(row, min(TOP_TOKENS, len(row) - 1))
        self.top_ids.append(best)
        self.top_logprobs.append(coarsened(row, best))
        if self.baseline:
            theirs = self.baseline.top_ids[place]
            self.from_baseline.kls.append(kl_divergence(self.baseline.logprobs[place], coarsened(row, theirs)))
            self.from_baseline.agreements.append(bool(best[0] == theirs[0]))


def measure(
    loaded: Loaded,
    text: ScoredText,
    thresholds: Sequence[float],
    slots: int,
    span_tokens: int,
    baseline: Baseline | None,
    on_progress: Callable[[float], None],
) -> Measurement:
    """`thresholds` start with 0, and `slots` is the cache to replay. A sweep takes `span_tokens` of each sequence."""
    model, inputs, count = loaded.model, text.ids[:-1], len(thresholds)
    stack, tallies = replaying(model.stack, thresholds, slots)
    result = Measurement(dict(zip(thresholds, map(ThresholdTrial, tallies), strict=True)), baseline)
    caches = [model.make_cache() for _ in thresholds]
    for cache in caches:
        cache.reserve(len(inputs))

    def run_span(start: int, end: int) -> None:
        def advance(steps: float) -> None:
            """Scoring counts as one more layer."""
            on_progress((start + (end - start) * steps / (len(stack.layers) + 1)) / len(inputs))

        segments = [Segment(cache, start, end - start) for cache in caches]
        sweep = Sweep(stack, segments, partial(model.embed, inputs[start:end] * count))
        model.pool.grow_slab()
        while not sweep.done:
            model.pool.heed_pressure()
            sweep.step()
            sweep.settle(checksum := sweep.x.sum())
            loaded.sources.check_reads()
            if not math.isfinite(checksum.item()):  # type: ignore[arg-type]
                raise NonFiniteError
            advance(sweep.layers_done)
        states = sweep.final_states()
        for first in range(max(start, OPENING_TOKENS - 1), end, SCORING_ROWS):
            last = min(first + SCORING_ROWS, end)
            result.add(model, [own[first - start : last - start] for own in states], text.ids[first + 1 : last + 1])
            advance(sweep.layers_done + (last - start) / (end - start))
        for cache in caches:
            cache.commit(end)

    for start in range(0, len(inputs), span_tokens):
        run_span(start, min(start + span_tokens, len(inputs)))
    loaded.sources.check()
    return result
