"""A forecast of speed, as a range. docs/memory-and-speed.md has its assumptions and their sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import factorial
from typing import NamedTuple

import numpy as np

from mlxglm.plan.compute import Compute, estimated_compute, prompt_seconds
from mlxglm.plan.footprint import Footprint
from mlxglm.plan.machine import this_machine
from mlxglm.plan.measured import compute_for
from mlxglm.plan.memory import Plan
from mlxglm.settings import ALWAYS_RUN
from mlxglm.tiles import SPAN_TOKENS

PROMPT_LENGTHS = (100, 2000, 16000)  # that `fit` shows
SERVED_LENGTHS = (10, 100, 1000, 2000, 4000, 8000, 16000, 32000)  # that a server's clients interpolate between
ASSUMED_SSD_GBPS = 5  # A server does not measure its drives, since that would slow the running requests.

# Hit rates from replays of real GLM-5.2 routing, by slots for each layer's 256 experts.
SLOTS = (0, 1, 2, 4, 8, 16, 32, 48, 64, 256)
LOW_HIT_RATES = (0, 0.025, 0.049, 0.098, 0.195, 0.286, 0.415, 0.511, 0.588, 1)  # LRU on every third token
HIGH_HIT_RATES = (0, 0.063, 0.109, 0.175, 0.271, 0.387, 0.525, 0.612, 0.674, 1)  # the best simple policy
# How many of a layer's 256 experts a prompt needs, by its tokens. The last point is extrapolated.
TOKENS = (1, 32, 64, 128, 256, 2000)
EXPERTS_NEEDED = (8, 98, 136, 175, 201, 256)
# The share of experts that each threshold skipped. With 2% hits, that is also the share of the reads.
THRESHOLDS = (0, 0.04, 0.08, 0.12, 0.16, 0.20)
SKIPPED_SHARES = (0, 0.007, 0.25, 0.60, 0.77, 0.84)
SKIPPING_SOURCE = "from the shares that colibri-poc published for Colibri on GLM-5.3"

# Each pair is for the fast and the slow end.
WAIT_SECONDS = (0.00025, 0.00034)  # for one wait for the GPU, as ds4 measured it
HOST_SECONDS = (0.00015, 0.00043)  # Python's time in a layer: the part with nothing queued on the GPU, or all of it
PREFILL_OVERLAP = (1.0, 0.5)  # the share of the shorter of a prefill's reads and compute that the longer hides
DISK_USE = (1.0, 0.85)  # of the measured rate
LINK_SECONDS = (0.0005, 0.002)  # assumed, for each MoE layer's exchange between Macs


class Range(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Forecast:
    hit_rate: Range
    tokens_per_second: Range
    first_token_seconds: dict[int, Range]  # by the prompt's length, with nothing of it cached


def forecast_speed(
    footprint: Footprint,
    slots: int,
    drive_rates: Sequence[float],
    macs: int = 1,
    compute: Compute | None = None,
    *,
    sparse: bool = True,
    prompt_lengths: Sequence[int] = PROMPT_LENGTHS,
    skip_below: float = 0.0,
) -> Forecast:
    """Forecasts for `slots` over all Macs, each of which has drives with `drive_rates`, in bytes a second."""
    c, layers, compute = footprint.config, len(footprint.config.moe_layers), compute or estimated_compute(None)
    expert_bytes = footprint.main.expert_bytes / footprint.routed_experts
    cached_share = min(1.0, slots / footprint.routed_experts)
    hit_rates, token_seconds, first_tokens = [], [], []
    for end, (curve, rates) in enumerate(((HIGH_HIT_RATES, compute.fast), (LOW_HIT_RATES, compute.slow))):
        rate = sum(drive_rates) * DISK_USE[end]
        hit_rate = float(np.interp(256 * cached_share, SLOTS, curve))
        skipped = (1 - hit_rate) * reads_skipped(skip_below, c.experts_per_token)
        reads = layers * _most_misses(c.experts_per_token, (1 - hit_rate - skipped) / macs, macs) * expert_bytes / rate
        work = token_bytes(footprint, skipped) / rates.token_bytes
        if compute.basis == "estimated":
            work += (layers + 1) * WAIT_SECONDS[end] + layers * HOST_SECONDS[end]  # The logits have a wait too.
            shared_and_hits = layers * (c.shared_width / c.expert_width + c.experts_per_token * hit_rate / macs)
            work -= min(reads, shared_and_hits * _expert_work_bytes(footprint) / rates.token_bytes)
        else:
            work -= min(reads, compute.overlap * work * (1 - hit_rate - skipped))
        hit_rates.append(hit_rate)
        token_seconds.append(reads + work + (macs > 1) * layers * LINK_SECONDS[end])

        times = []
        for tokens in prompt_lengths:
            needed = float(np.interp(tokens, TOKENS, EXPERTS_NEEDED)) / 256 * -(-tokens // SPAN_TOKENS)
            reads = needed * (1 - cached_share) * footprint.main.expert_bytes / (rate * macs)
            work = prompt_seconds(c, tokens, rates, sparse=sparse)
            times.append(reads + work - PREFILL_OVERLAP[end] * min(reads, work))
        first_tokens.append(times)
    return Forecast(
        Range(hit_rates[1], hit_rates[0]),
        Range(1 / token_seconds[1], 1 / token_seconds[0]),
        {tokens: Range(fast, slow) for tokens, fast, slow in zip(prompt_lengths, *first_tokens, strict=True)},
    )


def forecast_first_token(plan: Plan) -> dict[int, Range]:
    """For a server's clients: seconds by the prompt's length, with nothing of it cached."""
    macs, compute = plan.settings.macs, compute_for(plan.footprint, this_machine(), plan.settings.backend)
    slots, rates, sparse = plan.expert_slots * macs, [ASSUMED_SSD_GBPS * 1e9], plan.sparse_attention
    forecast = forecast_speed(plan.footprint, slots, rates, macs, compute, sparse=sparse, prompt_lengths=SERVED_LENGTHS)
    return forecast.first_token_seconds


def reading_seconds(first_token_seconds: Mapping[int, Range], tokens: int) -> Range:
    """What such a forecast gives for a prompt of any length."""
    lengths, ends = list(first_token_seconds), zip(*first_token_seconds.values(), strict=True)
    beyond = max(1.0, tokens / max(lengths))
    return Range(*(beyond * float(np.interp(tokens, lengths, end)) for end in ends))


def reads_skipped(threshold: float, experts_per_token: int) -> float:
    """The share of decoding's reads that `--skip-below` saves, if light experts miss as often as heavy ones."""
    return min(float(np.interp(threshold, THRESHOLDS, SKIPPED_SHARES)), max(0.0, 1 - ALWAYS_RUN / experts_per_token))


def token_bytes(footprint: Footprint, skipped_share: float = 0.0) -> float:
    """The weights that one token passes through, if it skips this share of its routed experts."""
    c, resident = footprint.config, footprint.main.unrouted_bytes - footprint.embedding_bytes
    return resident + len(c.moe_layers) * c.experts_per_token * (1 - skipped_share) * _expert_work_bytes(footprint)


def _expert_work_bytes(footprint: Footprint) -> float:
    """An expert's bytes. A smaller one takes as long to decode as int4 g64, so it counts as that."""
    c = footprint.config
    return max(footprint.main.expert_bytes / footprint.routed_experts, 3 * c.hidden * c.expert_width * 9 / 16)


def _most_misses(experts: int, chance: float, macs: int) -> float:
    """The expected number of misses on the Mac that has the most. An expert misses on a given Mac with `chance`."""
    # A multinomial's generating function: one series for the hits, and for each Mac one that ends at the limit.
    hits, misses = (np.array([p**n / factorial(n) for n in range(experts + 1)]) for p in (1 - chance * macs, chance))
    *at_most, anyhow = (reduce(np.convolve, [misses[: n + 1]] * macs, hits)[experts] for n in range(experts + 1))
    return float(sum(1 - each / anyhow for each in at_most))
