"""The indexer of DeepSeek sparse attention (DSA): a cheap score that picks the positions each query attends to."""

import mlx.core as mx

from mlxglm.formats.config import Config
from mlxglm.model.cache import index_key_name
from mlxglm.model.tiling import Tile, take
from mlxglm.model.weights import Weights
from mlxglm.ops.protocol import Ops

KEY_NORM_EPS = 1e-6


class Indexer:
    def __init__(self, c: Config, ops: Ops, weights: Weights, prefix: str, layer: int) -> None:
        self.c, self.ops, self.table = c, ops, index_key_name(layer)
        self.wq_b = weights.matrix(f"{prefix}wq_b.weight")
        self.wk = weights.matrix(f"{prefix}wk.weight")
        self.weights_proj = weights.matrix(f"{prefix}weights_proj.weight")
        self.k_norm = weights.vector(f"{prefix}k_norm.weight"), weights.vector(f"{prefix}k_norm.bias")

    def __call__(self, u: mx.array, query_latent: mx.array, tile: Tile) -> None:
        """Cache the tile's keys, and leave each sparse group's choice with its segment for this and later layers."""
        c, ops = self.c, self.ops
        rope = tile.positions, c.rope_dim, c.rope_theta
        keys = ops.rotate(mx.fast.layer_norm(ops.linear(u, self.wk), *self.k_norm, KEY_NORM_EPS), *rope)
        tables = [s.segment.cache.write(self.table, s.start, take(keys, s.rows)) for s in tile.stretches]
        if not any(stretch.groups[-1].sparse for stretch in tile.stretches):
            mx.async_eval(tables)  # Nothing reads them yet, and their graphs would pile up.
            return

        q = ops.rotate(ops.linear(query_latent, self.wq_b).reshape(-1, c.index_heads, c.index_dim), *rope)
        weights = ops.linear(u, self.weights_proj) * (c.index_heads * c.index_dim) ** -0.5
        chosen = []
        for stretch, table in zip(tile.stretches, tables, strict=True):
            for rows, start, end, sparse, closes_batch in stretch.groups:
                if sparse:
                    chosen.append(ops.select(take(q, rows), take(weights, rows), table[:end], c.index_topk))
                    stretch.segment.selections[start] = chosen[-1]
                if closes_batch:
                    mx.eval(chosen)
        mx.async_eval(tables)
