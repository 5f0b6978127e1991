"""Launches of the kernels that multiply a few rows by symmetric int4 or int8 matrices, in place in their buffers."""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import gcd
from typing import Any

import mlx.core as mx

from mlxglm.checkpoint.encodings import Encoding
from mlxglm.ops.metal_sources import load_kernel
from mlxglm.ops.protocol import Packed, Task

MAX_TOKENS = 8
MAX_TASKS = 8
THREADS = 128
LANES = 16
TILE = 4
DEPTH = 2
PADDING = (0,) * 8  # MLX would pass a table of fewer than 8 entries in another address space


@cache
def fits(tokens: int, cols: int, encoding: Encoding) -> bool:
    kind, bits, group, dtype, _ = encoding
    packed = kind == "symmetric" and bits in (4, 8) and dtype == "F32"
    return packed and cols % 16 == 0 and group % 16 == 0 and 0 < tokens <= MAX_TOKENS


class Matvec:
    def __init__(self) -> None:
        inputs = ["x", "table", *(f"w{task}" for task in range(MAX_TASKS))]
        self._gate_up = load_kernel("gate_up", inputs, "y", "matvec.h")
        self._down = load_kernel("down", inputs, "y", "matvec.h")

    def linear(self, x: mx.array, w: Packed) -> mx.array:
        rows, cols, encoding, offsets = w.placement
        inputs = [x, _linear_table(offsets), *[w.words] * MAX_TASKS]
        return self._down(inputs=inputs, **_plan(1, x.shape[0], rows, cols, encoding))[0]

    def mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        """Up to MAX_TASKS tasks that are alike in row count, shapes and encodings."""
        buffers = []
        first: list[int] = []
        second: list[int] = []
        for (words, gate, up, down), rows in tasks:
            buffers.append(words)
            first += (*gate.offsets, *up.offsets, *rows)
            second += down.offsets
        buffers += [words] * (MAX_TASKS - len(tasks))
        plan = _plan(len(tasks), len(rows), gate.rows, gate.cols, gate.encoding, up.encoding)
        (hidden,) = self._gate_up(inputs=[x, _table(first), *buffers], **plan)
        plan = _plan(len(tasks), len(rows), down.rows, down.cols, down.encoding)
        return self._down(inputs=[hidden, _table(second), *buffers], **plan)[0]


def _table(entries: Sequence[int]) -> mx.array:
    return mx.array([*entries, *PADDING], mx.uint32)


_linear_table = lru_cache(maxsize=4096)(_table)


@cache
def _plan(tasks: int, tokens: int, rows: int, cols: int, *encodings: Encoding) -> dict[str, Any]:
    """A launch's arguments, for one matrix or for gate and up."""
    tile = gcd(rows, TILE)
    rows_per_group = THREADS // len(encodings) // LANES * tile
    depth = gcd(cols // 16 // LANES, DEPTH) if cols % (16 * LANES) == 0 else 1
    template = {
        "ROWS": rows,
        "COLS": cols,
        "TOKENS": tokens,
        "TILE": tile,
        "LANES": LANES,
        "THREADS": THREADS,
        "DEPTH": depth,
    }
    for prefix, (_, bits, group, _, signed) in zip(("", "UP_"), encodings, strict=False):
        template |= {f"{prefix}BITS": bits, f"{prefix}GROUP": group, f"{prefix}SIGNED": int(signed)}
    return {
        "template": list(template.items()),
        "grid": (-(-rows // rows_per_group) * THREADS, tasks, 1),
        "threadgroup": (THREADS, 1, 1),
        "output_shapes": [(tasks * tokens, rows)],
        "output_dtypes": [mx.float32],
    }
