"""What the model asks of a back end. Activations are float32 throughout."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx

from mlxglm.formats.layout import Placement


class Packed(NamedTuple):
    """A matrix as the checkpoint stores it, somewhere inside `words`."""

    words: mx.array  # uint32, flat, evaluated; its start and each offset into it are 8-byte aligned
    placement: Placement


class Mlp(NamedTuple):
    """Three matrices in one buffer: a slot of the slab, a shared expert or a dense layer's MLP."""

    words: mx.array
    gate: Placement
    up: Placement
    down: Placement


class Task(NamedTuple):
    mlp: Mlp
    rows: Sequence[int]  # of x


class Ops(Protocol):
    @property
    def name(self) -> str: ...

    def norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        """RMS norm over the last axis."""

    def rotate(self, x: mx.array, positions: mx.array, dims: int, base: float) -> mx.array:
        """Rotary embedding of adjacent pairs among the first `dims` values of x [tokens, ..., width]."""

    def linear(self, x: mx.array, w: Packed, *, lazy: bool = False) -> mx.array:
        """`x @ w.T`: [tokens, cols] -> [tokens, rows]. `lazy` says that the result may never be used."""

    def per_head(self, x: mx.array, w: Packed, *, transpose: bool) -> mx.array:
        """With `w` as one block of rows for each head: `x[h] @ w[h].T` if `transpose`, else `x[h] @ w[h]`.

        [heads, tokens, in] -> [heads, tokens, out].
        """

    def mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        """`down(silu(gate x) * up x)` of each task's rows, one task after another: [all their rows, hidden].

        A task's result must not depend on which other tasks come with it, since that depends on the cache.
        For matrices of a rotated kind, the caller rotates x, and this rotates the input of `down`.
        """

    def select(self, q: mx.array, weights: mx.array, keys: mx.array, count: int) -> mx.array:
        """For each query, the `count` positions with the highest `sum_h weights[h] * relu(q[h] . key)`.

        q [tokens, heads, dim], weights [tokens, heads], keys [positions, dim] in float16 or float32 -> int32
        [tokens, count], ascending. The queries are the last `tokens` positions. Each sees the keys up to its own,
        which are more than `count`. Ties go to the lowest position, and -0.0 ties with 0.0.
        """

    def attend(self, q: mx.array, latents: mx.array, selected: mx.array | None, rank: int) -> mx.array:
        """`softmax(q . latent) @ latent[:rank]`: q [tokens, heads, width], already scaled -> [tokens, heads, rank].

        The queries are the last `tokens` of the positions in `latents` [positions, width]. Each sees its row of
        `selected`, or without that every position up to its own.
        """
