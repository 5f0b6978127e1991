"""Random work for an operation or a block-quantized kind: small and awkward to check it, or real-sized to time it."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from mlxglm.encodings import KINDS, Encoding
from mlxglm.encodings.grouped import INT4, INT8, UINT8
from mlxglm.formats.layout import ALIGNMENT, Placement
from mlxglm.ops.protocol import Mlp, Ops, Packed, Task
from mlxglm.ops.random_weights import random_parts

Trial = Callable[[Ops], mx.array]

# A group of 0 stands for the row's width.
INT4_G64 = Encoding(INT4, 64)
INT4_ROW = Encoding(INT4)
INT8_SIGNED = Encoding(INT8)
INT8_FLIPPED = Encoding(UINT8)


def checks(operation: str) -> list[Trial]:
    """Every encoding, the fewest and most rows, short last groups, and sizes that do and do not fill whole tiles."""
    if operation in KINDS:  # Each of these compiles a kernel or two, so they are few: three products and the decoder.
        encoding = Encoding(KINDS[operation])
        return [mlps_trial([1, 1], 4352, 256, [encoding] * 3), *(linear_trial(n, 21, 768, encoding) for n in (4, 17))]
    if operation == "linear":
        return [
            linear_trial(1, 48, 6144, INT4_G64),
            linear_trial(8, 44, 2064, INT4_G64),
            linear_trial(2, 44, 2064, INT4_ROW),
            linear_trial(1, 44, 2064, INT8_FLIPPED),
            linear_trial(3, 48, 2048, INT8_SIGNED),
        ]
    if operation == "mlps":
        return [
            mlps_trial([1] * 8 + [8], 272, 80, [INT4_G64] * 3),
            mlps_trial([2, 2], 1024, 64, [INT4_ROW, INT4_ROW, INT8_FLIPPED]),
            mlps_trial([1], 272, 80, [INT8_SIGNED] * 3),
        ]
    return [select_trial(2, 2600, dtype) for dtype in (mx.float16, mx.float32)]


def workload(operation: str) -> Trial:
    """What one layer asks for one token. For a kind, it is one expert."""
    if operation in KINDS:
        return mlps_trial([1], 6144, 2048, [Encoding(KINDS[operation])] * 3)
    if operation == "linear":
        return linear_trial(1, 6144, 16384, INT4_G64)
    if operation == "mlps":
        return mlps_trial([1] * 8, 6144, 2048, [INT4_G64] * 3)
    return select_trial(1, 32768, mx.float16)


def linear_trial(tokens: int, rows: int, cols: int, encoding: Encoding) -> Trial:
    rng = np.random.default_rng(0)
    x = mx.array(rng.standard_normal((tokens, cols), np.float32))
    words, (placement,) = random_matrices(rng, [(rows, cols)], [encoding])
    return lambda ops: ops.linear(x, Packed(words, placement))


def mlps_trial(row_counts: Sequence[int], hidden: int, width: int, encodings: Sequence[Encoding]) -> Trial:
    rng = np.random.default_rng(0)
    x = mx.array(rng.standard_normal((max(row_counts) + 3, hidden), np.float32))
    tasks = [random_task(rng, count, x, width, encodings) for count in row_counts]
    return lambda ops: ops.mlps(x, tasks)


def select_trial(
    tokens: int, positions: int, dtype: mx.Dtype, *, heads: int = 32, dim: int = 128, count: int = 2048
) -> Trial:
    """Small integers, so that the scores are exact in any order of addition. Repeated keys make ties."""
    rng = np.random.default_rng(0)
    q = mx.array(rng.integers(-3, 4, (tokens, heads, dim)).astype(np.float32))
    weights = mx.array(rng.integers(-400, 401, (tokens, heads)).astype(np.float32))
    distinct = rng.integers(-3, 4, (positions // 8 + 1, dim)).astype(np.float32)
    keys = mx.array(distinct[rng.integers(len(distinct), size=positions)], dtype)
    return lambda ops: ops.select(q, weights, keys, count)


def random_task(rng: np.random.Generator, count: int, x: mx.array, width: int, encodings: Sequence[Encoding]) -> Task:
    tokens, hidden = x.shape
    words, placements = random_matrices(rng, [(width, hidden), (width, hidden), (hidden, width)], encodings)
    return Task(Mlp(words, *placements), rng.permutation(tokens)[:count].tolist())


def random_matrices(
    rng: np.random.Generator, shapes: Sequence[tuple[int, int]], encodings: Sequence[Encoding]
) -> tuple[mx.array, list[Placement]]:
    """Matrices in one buffer, at offsets that differ from buffer to buffer."""
    data, placements = bytearray(), []
    for (rows, cols), given in zip(shapes, encodings, strict=True):
        encoding, offsets = given._replace(group=given.group or cols * given.kind.group_tensors), []
        for part in random_parts(rng, rows, cols, encoding):
            data += b"\xff" * (-len(data) % ALIGNMENT + ALIGNMENT * int(rng.integers(4)))  # NaN if read as a scale
            offsets.append(len(data))
            data += part.data
        placements.append(Placement(rows, cols, encoding, tuple(offsets)))
    return mx.array(np.frombuffer(data + bytes(-len(data) % 4), np.uint32)), placements
