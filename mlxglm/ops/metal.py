"""The back end for Macs: our kernels for a few rows, and MLX's own matrix products for many."""

from collections.abc import Collection, Sequence
from itertools import groupby

import mlx.core as mx

from mlxglm.checkpoint.encodings import Encoding
from mlxglm.ops import metal_indexer, metal_matvec
from mlxglm.ops.protocol import Packed, Task
from mlxglm.ops.reference import ReferenceOps, index_scores, top_positions

KERNELS = ("linear", "mlps", "index_scores", "top_k")


class MetalOps(ReferenceOps):
    """Builds graphs and never evaluates. The reference does the work of any kernel that is not in `kernels`."""

    name = "metal"

    def __init__(self, kernels: Collection[str] = KERNELS) -> None:
        self.kernels = frozenset(kernels)
        self._matvec = metal_matvec.Matvec()
        self._indexer = metal_indexer.Indexer()

    def linear(self, x: mx.array, w: Packed) -> mx.array:
        if "linear" in self.kernels and metal_matvec.fits(x.shape[0], w.placement.cols, w.placement.encoding):
            return self._matvec.linear(x, w)
        return super().linear(x, w)

    def mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        if "mlps" not in self.kernels:
            return super().mlps(x, tasks)
        outputs = []
        for (tokens, width, *encodings), group in groupby(tasks, _variant):
            alike = list(group)
            widths = x.shape[1], x.shape[1], width
            if all(map(metal_matvec.fits, [tokens] * 3, widths, encodings)):
                for first in range(0, len(alike), metal_matvec.MAX_TASKS):
                    outputs.append(self._matvec.mlps(x, alike[first : first + metal_matvec.MAX_TASKS]))
            else:
                outputs.append(super().mlps(x, alike))
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def select(self, q: mx.array, weights: mx.array, keys: mx.array, count: int) -> mx.array:
        if "index_scores" in self.kernels and metal_indexer.fits(*q.shape):
            scores = self._indexer.scores(q, weights, keys)
        else:
            scores = index_scores(q, weights, keys)
        if "top_k" in self.kernels:
            return self._indexer.top_positions(scores, count)
        return top_positions(scores, count)


def _variant(task: Task) -> tuple[int, int, Encoding, Encoding, Encoding]:
    """What the tasks of one launch have in common."""
    (_, gate, up, down), rows = task
    return len(rows), gate.rows, gate.encoding, up.encoding, down.encoding
