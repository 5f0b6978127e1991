"""The back end for Macs: our kernels for a few rows, and MLX's own matrix products for many."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import mlx.core as mx

from mlxglm.encodings import KINDS, Encoding, Kind
from mlxglm.ops import metal_blocks, metal_indexer, metal_matvec
from mlxglm.ops.hadamard import hadamard_rotate
from mlxglm.ops.metal_blocks import BlockKernels
from mlxglm.ops.metal_matvec import MAX_TASKS
from mlxglm.ops.protocol import Packed, Task
from mlxglm.ops.reference import ReferenceOps, index_scores, top_positions

INTEGER_KERNELS = ("linear", "mlps")
INDEXER_KERNELS = ("index_scores", "top_k")
BLOCK_KERNELS = tuple(name for name, kind in KINDS.items() if kind.is_block_quantized)
KERNELS = (*INTEGER_KERNELS, *INDEXER_KERNELS, *BLOCK_KERNELS)

# Decoding a block-quantized matrix moves 8 bytes a weight, so up to here several passes over it cost less.
PACKED_TOKENS = 16


class MetalOps(ReferenceOps):
    """Uses the kernels named in `kernels`, and stock MLX for the rest. A block kernel is named after its kind."""

    name = "metal"

    def __init__(self, kernels: Collection[str] = KERNELS) -> None:
        self.kernels = frozenset(kernels)
        self._matvec = metal_matvec.Matvec()
        self._indexer = metal_indexer.IndexerKernels()
        self._blocks: dict[Kind, BlockKernels] = {
            KINDS[name]: BlockKernels(KINDS[name]) for name in BLOCK_KERNELS if name in self.kernels
        }

    def linear(self, x: mx.array, w: Packed, *, lazy: bool = False) -> mx.array:
        tokens, encoding = x.shape[0], w.placement.encoding
        if (blocks := self._blocks.get(encoding.kind)) and 0 < tokens <= PACKED_TOKENS:
            if tokens <= metal_blocks.MAX_TOKENS:
                return blocks.linear(x, w)
            return mx.concatenate([blocks.linear(x[rows], w) for rows in _passes(tokens)])
        if "linear" in self.kernels and metal_matvec.fits(tokens, w.placement.cols, encoding):
            return self._matvec.linear(x, w)
        return super().linear(x, w, lazy=lazy)

    def per_head(self, x: mx.array, w: Packed, *, transpose: bool) -> mx.array:
        heads, tokens, cols = x.shape
        if (blocks := self._blocks.get(w.placement.encoding.kind)) and transpose and tokens <= PACKED_TOKENS:
            parts = [x] if tokens <= metal_blocks.MAX_TOKENS else [x[:, rows] for rows in _passes(tokens)]
            parts = [blocks.linear(part.reshape(-1, cols), w, heads).reshape(*part.shape[:2], -1) for part in parts]
            return mx.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        return super().per_head(x, w, transpose=transpose)

    def mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        outputs = []
        for (tokens, width, *encodings), group in groupby(self._in_passes(tasks), _variant):
            alike, widths = list(group), (x.shape[1], x.shape[1], width)
            if tokens <= metal_blocks.MAX_TOKENS and all(encoding.kind in self._blocks for encoding in encodings):
                launch = self._block_mlps
            elif "mlps" in self.kernels and all(map(metal_matvec.fits, [tokens] * 3, widths, encodings)):
                launch = self._matvec.mlps
            else:
                launch = super().mlps
            outputs += [launch(x, alike[first : first + MAX_TASKS]) for first in range(0, len(alike), MAX_TASKS)]
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def decode(self, w: Packed) -> mx.array:
        blocks = self._blocks.get(w.placement.encoding.kind)
        return blocks.decode(w) if blocks else super().decode(w)

    def select(self, q: mx.array, weights: mx.array, keys: mx.array, count: int) -> mx.array:
        if "index_scores" in self.kernels and metal_indexer.fits(*q.shape):
            scores = self._indexer.scores(q, weights, keys)
        else:
            scores = index_scores(q, weights, keys)
        if "top_k" in self.kernels:
            return self._indexer.top_positions(scores, count)
        return top_positions(scores, count)

    def _in_passes(self, tasks: Sequence[Task]) -> Iterator[Task]:
        for task in tasks:
            if (
                metal_blocks.MAX_TOKENS < len(task.rows) <= PACKED_TOKENS
                and task.mlp.gate.encoding.kind in self._blocks
            ):
                yield from (Task(task.mlp, task.rows[rows]) for rows in _passes(len(task.rows)))
            else:
                yield task

    def _block_mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        _, gates, ups, downs = zip(*[task.mlp for task in tasks], strict=True)
        gate, up, down = (self._blocks[matrices[0].encoding.kind] for matrices in (gates, ups, downs))
        if gate is up:
            hidden = gate.products(x, tasks, gates, ups)
        else:
            gated = gate.products(x, tasks, gates)
            hidden = gated * mx.sigmoid(gated) * up.products(x, tasks, ups)
        if downs[0].encoding.kind.rotated:
            hidden = hadamard_rotate(hidden)
        tokens = len(tasks[0].rows)
        in_order = [Task(task.mlp, range(i * tokens, (i + 1) * tokens)) for i, task in enumerate(tasks)]
        return down.products(hidden, in_order, downs)


def _passes(tokens: int) -> list[slice]:
    return [slice(first, first + metal_blocks.MAX_TOKENS) for first in range(0, tokens, metal_blocks.MAX_TOKENS)]


def _variant(task: Task) -> tuple[int, int, Encoding, Encoding, Encoding]:
    """What the tasks of one launch have in common."""
    (_, gate, up, down), rows = task
    return len(rows), gate.rows, gate.encoding, up.encoding, down.encoding
