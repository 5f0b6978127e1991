"""Random matrices in any encoding, to check and time kernels with."""

import numpy as np
from numpy.typing import NDArray

from mlxglm.encodings import Encoding, Kind
from mlxglm.encodings.source import trace


def random_blocks(rng: np.random.Generator, kind: Kind, count: int, scale: float) -> NDArray[np.uint8]:
    """[count, bytes of a block]. All is random, but the float16 fields lie between `scale` and twice it."""
    blocks = np.frombuffer(bytearray(rng.bytes(count * kind.nbytes)), np.uint8).reshape(count, -1)
    for offset in trace(kind).half_offsets:
        blocks.view(np.float16)[:, offset // 2] = (1 + rng.random(count, np.float32)) * scale
    return blocks


def random_parts(rng: np.random.Generator, rows: int, cols: int, encoding: Encoding) -> list[NDArray[np.uint8]]:
    """The bytes of a block-quantized matrix, or the codes and the scales of a symmetric one."""
    kind, group, _ = encoding
    blocks = random_blocks(rng, kind, rows * cols // kind.columns, 0.01 / cols**0.5).reshape(-1)
    if not kind.affine:
        return [blocks]
    scales = (1 + rng.random(rows * -(-cols // group), np.float32)) * (2.0 ** (1 - kind.affine.bits) / cols**0.5)
    return [blocks, scales.view(np.uint8)]
