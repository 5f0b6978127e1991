"""The rotation that E8's rows were stored in. Inputs get the same one, which leaves each product unchanged."""

from functools import cache

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray


def hadamard_rotate(x: mx.array) -> mx.array:
    """Cuts the last axis into powers of two, smallest first. Each has some signs flipped, and is then transformed."""
    width = x.shape[-1]
    sizes = [1 << bit for bit in range(width.bit_length()) if width >> bit & 1]
    pieces = [mx.hadamard_transform(x[..., width % n : width % n + n] * mx.array(_signs(n))) for n in sizes]
    return mx.concatenate(pieces, axis=-1) if len(pieces) > 1 else pieces[0]


@cache
def _signs(count: int) -> NDArray[np.float32]:
    """Colibri's: the top byte of each draw of xorshift64* gives eight, and a set bit is negative."""
    state, draws = 417 + count, bytearray()
    for _ in range(count // 8):
        state ^= state >> 12
        state ^= (state << 25) % 2**64
        state ^= state >> 27
        draws.append(state * 2685821657736338717 % 2**64 >> 56)
    return (1 - 2 * np.unpackbits(np.frombuffer(draws, np.uint8), bitorder="little").astype(np.int8)).astype(np.float32)
