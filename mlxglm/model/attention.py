"""Multi-head latent attention (MLA), absorbed: queries move into the latent space, so keys are never expanded."""

import mlx.core as mx

from mlxglm.formats.config import Config
from mlxglm.model.cache import latent_name
from mlxglm.model.indexer import Indexer
from mlxglm.model.tiling import Tile, take
from mlxglm.model.weights import Weights
from mlxglm.ops.protocol import Ops


class Attention:
    def __init__(self, c: Config, ops: Ops, weights: Weights, prefix: str, layer: int, *, indexed: bool) -> None:
        self.c, self.ops, self.table = c, ops, latent_name(layer)
        self.latent_eps = c.norm_eps  # as in vLLM, SGLang and Colibri; transformers fixes it at 1e-6
        self.q_a_proj = weights.matrix(f"{prefix}q_a_proj.weight")
        self.q_a_layernorm = weights.vector(f"{prefix}q_a_layernorm.weight")
        self.q_b_proj = weights.matrix(f"{prefix}q_b_proj.weight")
        self.kv_a_proj_with_mqa = weights.matrix(f"{prefix}kv_a_proj_with_mqa.weight")
        self.kv_a_layernorm = weights.vector(f"{prefix}kv_a_layernorm.weight")
        self.kv_b_proj = weights.up_projections(prefix)
        self.o_proj = weights.matrix(f"{prefix}o_proj.weight")
        self.indexer = Indexer(c, ops, weights, f"{prefix}indexer.", layer) if indexed else None

    def latents(self, u: mx.array, positions: mx.array) -> mx.array:
        """The rows to cache, [tokens, rank + rope]. They depend on the layer's input alone."""
        c = self.c
        compressed, rotary = mx.split(self.ops.linear(u, self.kv_a_proj_with_mqa), [c.kv_rank], axis=-1)
        normed = self.ops.norm(compressed, self.kv_a_layernorm, self.latent_eps)
        return mx.concatenate([normed, self.ops.rotate(rotary, positions, c.rope_dim, c.rope_theta)], axis=-1)

    def __call__(self, u: mx.array, tile: Tile) -> mx.array:
        c, ops, up = self.c, self.ops, self.kv_b_proj
        query_latent = ops.norm(ops.linear(u, self.q_a_proj), self.q_a_layernorm, self.latent_eps)
        if self.indexer:
            self.indexer(u, query_latent, tile)

        q = ops.linear(query_latent, self.q_b_proj).reshape(u.shape[0], c.heads, -1)
        plain, rotary = mx.split(q, [c.nope_dim], axis=-1)
        absorbed = ops.per_head(plain.swapaxes(0, 1), up.key, transpose=up.key_is_transposed).swapaxes(0, 1)
        rotary = ops.rotate(rotary, tile.positions, c.rope_dim, c.rope_theta)
        q = mx.concatenate([absorbed, rotary], axis=-1) * (c.nope_dim + c.rope_dim) ** -0.5

        mixed = self._attend(q, self.latents(u, tile.positions), tile)  # [tokens, heads, rank]
        values = ops.per_head(mixed.swapaxes(0, 1), up.value, transpose=True).swapaxes(0, 1)
        return ops.linear(values.reshape(u.shape[0], -1), self.o_proj)

    def _attend(self, q: mx.array, latents: mx.array, tile: Tile) -> mx.array:
        outputs = []
        for segment, own_rows, position, groups in tile.stretches:
            table = segment.cache.write(self.table, position, take(latents, own_rows))
            first = min(segment.cache.first_rows.get(self.table, 0), position)
            if len(groups) > 1 and not groups[-1].sparse:
                table = table[: groups[-1].end].astype(mx.float32)  # once, and not for each group
            for rows, start, end, sparse, closes_batch in groups:
                selected = segment.selections[start] if sparse else None
                outputs.append(self.ops.attend(take(q, rows), table[first:end], selected, self.c.kv_rank))
                if closes_batch:
                    mx.eval(outputs)
        return mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]
