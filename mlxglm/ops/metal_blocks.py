"""Launches of the kernels for block-quantized matrices. Metal compiles them for each kind, around its decoder."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxglm.encodings import Kind
from mlxglm.encodings.kind import PIECE_COLUMNS
from mlxglm.encodings.source import trace
from mlxglm.formats.layout import Placement
from mlxglm.ops.codebooks import load_codebook
from mlxglm.ops.metal_matvec import MAX_TASKS, PADDING
from mlxglm.ops.metal_sources import load_kernel
from mlxglm.ops.protocol import Packed, Task

MAX_TOKENS = 4  # in one pass over a matrix; their pieces of x must fit in threadgroup memory
THREADS = 256
THREADGROUP_BYTES = 30 << 10  # for the codebook and x, of Metal's 32 KB
STAGED_PIECE_BYTES = 144  # as in block_product.metal
GRID_UNIT = 16384.0  # a magnitude over this is a half with three exponent bits
GRID_MASKS = 0xE01FE01F, 0x1FE01FE0  # the bits of a word's even magnitudes, and of its odd ones


class BlockKernels:
    """The kernels of one kind."""

    def __init__(self, kind: Kind) -> None:
        codebook, traced = _codebook_words(kind), trace(kind)
        constants = {
            "BLOCK_COLUMNS": kind.columns,
            "BLOCK_BYTES": kind.nbytes,
            "CODEBOOK_PAIRS": codebook.size // 2,
            "SCALED_RUNS": traced.scaled_runs,
            "HAS_BIAS": int(traced.has_bias),
            "UNIT": f"{GRID_UNIT if traced.has_grid else 1.0}f",
            "DECODE": f"decode_{kind.name}",
        }
        variant = kind.name, "".join(f"#define {name} {value}\n" for name, value in constants.items()) + traced.function
        inputs = ["x", "table", "codebook", *(f"w{task}" for task in range(MAX_TASKS))]
        self._product = load_kernel("block_product", inputs, "y", "pieces.h", variant=variant)
        self._decode = load_kernel("block_decode", ["table", "codebook", "w"], "y", "pieces.h", variant=variant)
        self._staged_pieces = (THREADGROUP_BYTES - codebook.nbytes) // STAGED_PIECE_BYTES
        self._codebook = mx.array(np.append(codebook, np.array(GRID_MASKS, np.uint32)))

    def decode(self, w: Packed) -> mx.array:
        rows, cols, _, (offset,) = w.placement
        pieces = rows * cols // PIECE_COLUMNS
        return self._decode(
            inputs=[_table([pieces, offset, 0]), self._codebook, w.words],
            template=[("THREADS", THREADS)],
            grid=(-(-pieces // THREADS) * THREADS, 1, 1),
            threadgroup=(THREADS, 1, 1),
            output_shapes=[(rows, cols)],
            output_dtypes=[mx.float32],
        )[0]

    def linear(self, x: mx.array, w: Packed, heads: int = 1) -> mx.array:
        """x is [heads * tokens, cols], and each head has its own rows of the matrix."""
        tokens, placement = x.shape[0] // heads, w.placement
        inputs = [x, _linear_table(placement, heads, tokens), self._codebook, *[w.words] * MAX_TASKS]
        plan = _plan(heads, tokens, placement.rows // heads, placement.cols, 1, self._staged_pieces)
        return self._product(inputs=inputs, **plan)[0]

    def products(self, x: mx.array, tasks: Sequence[Task], *matrices: Sequence[Placement]) -> mx.array:
        """Each task's rows times its matrix. Given each task's gate and then each one's up, their SwiGLU."""
        rows, cols, _, _ = matrices[0][0]
        entries = [rows]
        for task, first, last in zip(tasks, matrices[0], matrices[-1], strict=True):
            entries += (*first.offsets, *last.offsets, *task.rows)
        buffers = [task.mlp.words for task in tasks]
        inputs = [x, _table(entries), self._codebook, *buffers, *buffers[:1] * (MAX_TASKS - len(tasks))]
        plan = _plan(len(tasks), len(tasks[0].rows), rows, cols, len(matrices), self._staged_pieces)
        return self._product(inputs=inputs, **plan)[0]


def _table(entries: Sequence[int]) -> mx.array:
    return mx.array([*entries, *PADDING], mx.uint32)


@lru_cache(maxsize=4096)
def _linear_table(placement: Placement, heads: int, tokens: int) -> mx.array:
    rows = placement.rows // heads
    entries = [rows]
    for head in range(heads):
        entries += (*placement.take_rows(head * rows, rows).offsets, 0, *range(head * tokens, (head + 1) * tokens))
    return _table(entries)


@cache
def _plan(tasks: int, tokens: int, rows: int, cols: int, matrices: int, staged_pieces: int) -> dict[str, Any]:
    pieces = cols // PIECE_COLUMNS
    lanes = 8 if pieces <= 8 else 16 if pieces < 128 else 32
    tile = 4 if tokens == 1 else 2
    steps = -(-pieces // lanes)  # that a lane takes along a row
    most = min(staged_pieces // (tokens * lanes), 6)  # A stage is unrolled, and longer code is slower.
    stage = max(count for count in range(1, most + 1) if steps % count == 0)
    rows_per_group = THREADS // lanes * tile // matrices
    template = {
        "THREADS": THREADS,
        "COLS": cols,
        "TOKENS": tokens,
        "GATED": matrices - 1,
        "LANES": lanes,
        "TILE": tile,
        "STAGE": stage * lanes,
    }
    return {
        "template": list(template.items()),
        "grid": (-(-rows // rows_per_group) * THREADS, tasks, 1),
        "threadgroup": (THREADS, 1, 1),
        "output_shapes": [(tasks * tokens, rows)],
        "output_dtypes": [mx.float32],
    }


def _codebook_words(kind: Kind) -> NDArray[np.uint32]:
    """The codebook as pieces.h reads it, in eight words or more: MLX passes fewer in another address space."""
    if kind.codebook is None:
        return np.zeros(8, np.uint32)
    values = load_codebook(kind.codebook)
    if values.ndim == 1:
        return values.view(np.uint32)
    a, b, c, d = (values.reshape(-1, 4) / GRID_UNIT).astype(np.float16).view(np.uint16).astype(np.uint32).T
    words: NDArray[np.uint32] = a >> 8 | a << 24 | b | c << 8 | d << 16
    return words
