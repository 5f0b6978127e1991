"""What the engine says back. A request's events are any number of `Progress`, then `Token`s, then one `Finished`."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, those that were not computed again
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    expert_hits: int = 0
    expert_misses: int = 0  # each is one read of an expert that was needed
    expert_bytes_read: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Progress:
    """Sent when the request leaves the queue, and after each layer of a long prompt."""

    fraction: float
    seconds_left: float | None
    cached_tokens: int


@dataclass(frozen=True)
class Token:
    """Never a stop token. Log-probabilities are the model's own, before bias, penalties and temperature."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Finished:
    reason: Literal["stop", "length", "cancelled", "error"]
    stats: Stats
    error: Exception | None = None


Event = Progress | Token | Finished


@dataclass(frozen=True)
class JobStatus:
    id: int
    state: Literal["queued", "prefill", "decode"]
    progress: Progress | None
    stats: Stats


@dataclass(frozen=True)
class Status:
    """The engine at one moment. `totals` counts from its start, and a read that a batch shared only once."""

    jobs: tuple[JobStatus, ...]
    totals: Stats
