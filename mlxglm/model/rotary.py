"""Rotary position embedding."""

import mlx.core as mx

from mlxglm.checkpoint.config import Config


def rotate(c: Config, x: mx.array, positions: mx.array) -> mx.array:
    """Rotate adjacent pairs among the first `rope_dim` values of x [tokens, ..., width].

    Each token is a batch of its own to MLX, so that sequences at different positions share one call.
    """
    batched = x.reshape(x.shape[0], -1, 1, x.shape[-1])
    rotated = mx.fast.rope(batched, c.rope_dim, traditional=True, base=c.rope_theta, scale=1.0, offset=positions)
    return rotated.reshape(x.shape)
