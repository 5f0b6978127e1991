"""The whole model."""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from mlxglm.errors import RequestError
from mlxglm.experts.pool import MemoryPool
from mlxglm.experts.work import Counters, ExpertProvider
from mlxglm.formats import names
from mlxglm.model.cache import KVCache
from mlxglm.model.layer import Layer
from mlxglm.model.mtp import MtpHead
from mlxglm.model.sweep import Stack, Sweep
from mlxglm.model.tiling import Segment
from mlxglm.model.weights import Weights
from mlxglm.ops.protocol import Ops


class Glm:
    def __init__(
        self, ops: Ops, weights: Weights, experts: ExpertProvider, pool: MemoryPool, mtp: MtpHead | None
    ) -> None:
        c, sparse = pool.plan.footprint.config, pool.plan.sparse_attention
        self.config, self.ops, self.pool, self.mtp = c, ops, pool, mtp
        self.context_length, self.kv_dtype = pool.plan.context_length, getattr(mx, pool.plan.settings.kv_dtype)
        self.embed = weights.embed
        layers = [Layer(c, ops, weights, number, sparse_attention=sparse) for number in range(c.layers)]
        self.stack = Stack(c, ops, layers, weights.vector(names.FINAL_NORM), experts, pool, sparse)
        self.lm_head = weights.matrix(names.HEAD)

    @property
    def counters(self) -> Counters:
        """The hits, misses and reads so far, of the main and the MTP experts together."""
        return self.stack.experts.counters + (self.mtp.stack.experts.counters if self.mtp else Counters())

    def make_cache(self) -> KVCache:
        return KVCache(self.kv_dtype, self.pool, self.context_length)

    def check_context(self, tokens: int) -> None:
        if tokens > self.context_length:
            cure = self.pool.plan.context_note or " Raise context_length."
            raise RequestError(f"{tokens} tokens pass the context of {self.context_length}.{cure}")

    def begin(self, feeds: Sequence[tuple[KVCache, Sequence[int]]], *, skip_below: float = 0.0) -> Sweep:
        """Starts a sweep that continues each cache with its tokens."""
        segments = [Segment(cache, cache.length, len(tokens)) for cache, tokens in feeds]
        self.check_context(max(segment.start + segment.count for segment in segments))
        embed = partial(self.embed, [token for _, tokens in feeds for token in tokens])
        sweep = Sweep(self.stack, segments, embed, skip_below=skip_below)
        self.pool.grow_slab()
        return sweep

    def head(self, states: mx.array, *, lazy: bool = False) -> mx.array:
        """The logits of `states`. With `lazy` they are computed only if used, as a whole prompt's seldom are."""
        return self.ops.linear(states, self.lm_head, lazy=lazy)
