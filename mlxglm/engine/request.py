"""What a caller asks of the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: bias, penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0  # on generated tokens
    frequency_penalty: float = 0.0  # on generated tokens
    repetition_penalty: float = 1.0  # on the prompt's tokens too
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Constraint(Protocol):
    """Limits which token may come next. It sees only final tokens, never drafts, so it needs no rollback."""

    def allowed(self) -> NDArray[np.bool_] | None:
        """One flag for each id that has a token, or None while any may follow."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int | None = None  # clamped to the room left in the context; 0 only fills the prompt cache
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None  # has state: one for each request
    top_logprobs: int | None = None  # None reports no log-probabilities, 0 only the chosen token's
    pin: bool = False  # keep the prompt in the disk cache until it is cleared
