"""Every operation in stock MLX, on views of the same bytes: the truth in tests, and the fallback anywhere."""

from collections.abc import Sequence
from math import gcd

import mlx.core as mx

from mlxglm.encodings.grouped import FLOATS
from mlxglm.formats.layout import ALIGNMENT
from mlxglm.ops.decoding import affine_parts, dequantize
from mlxglm.ops.hadamard import hadamard_rotate
from mlxglm.ops.protocol import Packed, Task
from mlxglm.tiles import PANEL_WEIGHTS


class ReferenceOps:
    """Builds graphs, and evaluates only the products with decoded weights, to bound the memory that those take."""

    name = "reference"
    _in_flight: mx.array | None = None

    def norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def rotate(self, x: mx.array, positions: mx.array, dims: int, base: float) -> mx.array:
        # Each token is a batch of its own to MLX, so that sequences at different positions share one call.
        batched = x.reshape(x.shape[0], -1, 1, x.shape[-1])
        return mx.fast.rope(batched, dims, traditional=True, base=base, scale=1.0, offset=positions).reshape(x.shape)

    def linear(self, x: mx.array, w: Packed, *, lazy: bool = False) -> mx.array:
        rows, cols, encoding, _ = w.placement
        if _stock_group(w):
            return _stock_product(x, w, (rows,), transpose=True)
        if encoding.kind is FLOATS["F32"]:
            return x @ dequantize(w).T
        step, panels = max(1, PANEL_WEIGHTS // cols // ALIGNMENT) * ALIGNMENT, []
        for first in range(0, rows, step):
            panels.append(x @ self.decode(Packed(w.words, w.placement.take_rows(first, min(step, rows - first)))).T)
            if not lazy:
                self._pace(panels[-1])
        return mx.concatenate(panels, axis=1) if len(panels) > 1 else panels[0]

    def per_head(self, x: mx.array, w: Packed, *, transpose: bool) -> mx.array:
        row_shape = x.shape[0], w.placement.rows // x.shape[0]
        if _stock_group(w):
            return _stock_product(x, w, row_shape, transpose=transpose)
        matrix = self.decode(w).reshape(*row_shape, -1)
        return self._pace(x @ (matrix.swapaxes(1, 2) if transpose else matrix))

    def mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        outputs = []
        for (words, *placements), rows in tasks:
            gate, up, down = (Packed(words, placement) for placement in placements)
            v = x[mx.array(list(rows))]
            g = self.linear(v, gate)
            hidden = g * mx.sigmoid(g) * self.linear(v, up)
            outputs.append(
                self.linear(hadamard_rotate(hidden) if down.placement.encoding.kind.rotated else hidden, down)
            )
        return mx.concatenate(outputs)

    def select(self, q: mx.array, weights: mx.array, keys: mx.array, count: int) -> mx.array:
        return top_positions(index_scores(q, weights, keys), count)

    def attend(self, q: mx.array, latents: mx.array, selected: mx.array | None, rank: int) -> mx.array:
        tokens, heads, width = q.shape
        if selected is not None:
            chosen = latents[selected].astype(mx.float32)  # [tokens, count, width]
            return mx.softmax(q @ chosen.swapaxes(1, 2), axis=-1) @ chosen[..., :rank]
        latents = latents.astype(mx.float32)
        scores = (q.reshape(-1, width) @ latents.T).reshape(tokens, heads, -1)
        if tokens > 1:
            scores = mx.where(_visible(tokens, latents.shape[0])[:, None], scores, -mx.inf)
        weights = mx.softmax(scores, axis=-1).reshape(tokens * heads, -1)
        return (weights @ latents[:, :rank]).reshape(tokens, heads, rank)

    def decode(self, w: Packed) -> mx.array:
        return dequantize(w)

    def _pace(self, product: mx.array) -> mx.array:
        """Start this product and wait for the one before. The GPU stays busy, and only two panels are decoded."""
        earlier, self._in_flight = self._in_flight, None
        mx.async_eval(product)
        mx.eval(earlier)
        self._in_flight = product
        return product


def index_scores(q: mx.array, weights: mx.array, keys: mx.array) -> mx.array:
    """[tokens, positions], with -inf at the positions that a query cannot see."""
    tokens, heads, dim = q.shape
    dots = (q.reshape(-1, dim) @ keys.astype(mx.float32).T).reshape(tokens, heads, -1)
    scores = (weights[:, None] @ mx.maximum(dots, 0)).squeeze(1)
    return mx.where(_visible(tokens, keys.shape[0]), scores, -mx.inf)


def top_positions(scores: mx.array, count: int) -> mx.array:
    # MLX's sort is stable, which gives ties to the lowest position.
    return mx.sort(mx.argsort(-scores, axis=-1)[:, :count], axis=-1).astype(mx.int32)


def _visible(tokens: int, positions: int) -> mx.array:
    return mx.arange(positions) <= mx.arange(positions - tokens, positions)[:, None]


def _stock_group(w: Packed) -> int:
    """The group size with which MLX's own product reads the matrix, or 0 if it cannot."""
    _, cols, (kind, group, _), _ = w.placement
    step = gcd(group, cols, 128)
    return step if kind.affine and step >= 32 else 0


def _stock_product(x: mx.array, w: Packed, row_shape: tuple[int, ...], *, transpose: bool) -> mx.array:
    step, (_, cols, _, _) = _stock_group(w), w.placement
    codes, scales, biases = (part.reshape(*row_shape, -1) for part in affine_parts(w, step))
    bits = 32 * codes.shape[-1] // cols
    return mx.quantized_matmul(x, codes, scales, biases, transpose=transpose, group_size=step, bits=bits)
