"""Which experts to keep. A policy decides speed only, never a result."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

# An expert's score is a weighted sum of its uses, each decayed at these half-lives, in tokens.
HALF_LIVES = (1.0, 4.0, 32.0, 256.0)
WEIGHTS = (1.0, 0.3, 0.1, 0.0025)
URGENCY = 0.5  # the bonus of the layer that runs next, over the one that just ran and must wait a whole token


class Policy(Protocol):
    """A key is `layer * experts + expert`."""

    def use(self, layer: int, shares: Mapping[int, float]) -> list[int]:
        """One pass needs these experts, each for this share of its tokens. Returns the keys that are not kept.

        Those are experts that were held before, or were only just used.
        """

    def forget(self, key: int) -> None:
        """A kept expert never arrived."""

    def __contains__(self, key: int) -> bool: ...


class DecayedCounts:
    """One pool for all layers. A pass counts as one token however long it is, so a prompt cannot flush the cache."""

    def __init__(self, layers: int, experts: int, capacity: int) -> None:
        self._experts, self._capacity = experts, capacity
        self._decay = (0.5 ** (1 / np.array(HALF_LIVES, np.float32)))[:, None]
        self._weights = np.array(WEIGHTS, np.float32)
        self._counts = np.zeros((layers, len(HALF_LIVES), experts), np.float32)
        self._scores = np.zeros((layers, experts), np.float32)
        self._urgency = np.tile(np.linspace(1 + URGENCY, 1, layers, dtype=np.float32), 2)[:, None]
        self._kept: set[int] = set()
        self._pool = np.zeros(0, np.intp)  # the same keys, for NumPy

    def use(self, layer: int, shares: Mapping[int, float]) -> list[int]:
        used = np.zeros(self._experts, np.float32)
        used[list(shares)] = list(shares.values())
        counts = self._counts[layer]
        counts *= self._decay
        counts += used
        np.dot(self._weights, counts, out=self._scores[layer])

        first = layer * self._experts
        new = [first + expert for expert in shares if first + expert not in self._kept]
        if not new:
            return []
        self._kept.update(new)
        pool = np.concatenate((self._pool, new))
        excess = max(0, len(pool) - self._capacity)
        if excess:
            layers = len(self._scores)
            scores = self._scores * self._urgency[layers - 1 - layer :][:layers]
            pool = pool[scores.take(pool).argpartition(excess - 1)]
        self._pool = pool[excess:]
        dropped: list[int] = pool[:excess].tolist()
        self._kept.difference_update(dropped)
        return dropped

    def forget(self, key: int) -> None:
        self._kept.remove(key)
        self._pool = self._pool[self._pool != key]

    def __contains__(self, key: int) -> bool:
        return key in self._kept
