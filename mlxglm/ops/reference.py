"""Every operation in stock MLX, on views of the same bytes: the truth in tests, and the fallback anywhere."""

from collections.abc import Sequence
from math import gcd

import mlx.core as mx

from mlxglm.ops.protocol import Packed, Task

MX_DTYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}
SIGN_BITS = 0x80808080


class ReferenceOps:
    """Builds graphs and never evaluates."""

    name = "reference"

    def norm(self, x: mx.array, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(x, weight, eps)

    def rotate(self, x: mx.array, positions: mx.array, dims: int, base: float) -> mx.array:
        # Each token is a batch of its own to MLX, so that sequences at different positions share one call.
        batched = x.reshape(x.shape[0], -1, 1, x.shape[-1])
        return mx.fast.rope(batched, dims, traditional=True, base=base, scale=1.0, offset=positions).reshape(x.shape)

    def linear(self, x: mx.array, w: Packed) -> mx.array:
        return _product(x, w, (w.placement.rows,), transpose=True)

    def per_head(self, x: mx.array, w: Packed, *, transpose: bool) -> mx.array:
        heads = x.shape[0]
        return _product(x, w, (heads, w.placement.rows // heads), transpose=transpose)

    def mlps(self, x: mx.array, tasks: Sequence[Task]) -> mx.array:
        outputs = []
        for (words, *placements), rows in tasks:
            gate, up, down = (Packed(words, placement) for placement in placements)
            v = x[mx.array(list(rows))]
            g = self.linear(v, gate)
            outputs.append(self.linear(g * mx.sigmoid(g) * self.linear(v, up), down))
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


def index_scores(q: mx.array, weights: mx.array, keys: mx.array) -> mx.array:
    """[tokens, positions], with -inf at the positions that a query cannot see."""
    tokens, heads, dim = q.shape
    dots = (q.reshape(-1, dim) @ keys.astype(mx.float32).T).reshape(tokens, heads, -1)
    scores = (weights[:, None] @ mx.maximum(dots, 0)).squeeze(1)
    return mx.where(_visible(tokens, keys.shape[0]), scores, -mx.inf)


def top_positions(scores: mx.array, count: int) -> mx.array:
    # MLX's sort is stable, which gives ties to the lowest position.
    return mx.sort(mx.argsort(-scores, axis=-1)[:, :count], axis=-1).astype(mx.int32)


def dequantize(w: Packed) -> mx.array:
    """float32 [rows, cols]."""
    rows, cols, (kind, bits, group, dtype, _), _ = w.placement
    if kind == "float":
        return _part(w, 0, rows * cols, MX_DTYPES[dtype]).reshape(rows, cols).astype(mx.float32)
    if kind == "affine":
        codes, scales, biases = _affine(w, group)
        return mx.dequantize(codes, scales, biases, group_size=group, bits=bits)
    codes = (_codes(w)[..., None] >> mx.arange(0, 32, bits, dtype=mx.uint32)) & ((1 << bits) - 1)
    return (codes.reshape(rows, cols).astype(mx.float32) - (1 << bits - 1)) * _scales(w, 1, 1)


def _visible(tokens: int, positions: int) -> mx.array:
    return mx.arange(positions) <= mx.arange(positions - tokens, positions)[:, None]


def _product(x: mx.array, w: Packed, row_shape: tuple[int, ...], *, transpose: bool) -> mx.array:
    _, cols, encoding, _ = w.placement
    step = gcd(encoding.group, cols, 128)  # MLX takes groups of 32, 64 and 128 only
    if encoding.kind == "float" or step < 32:
        matrix = dequantize(w).reshape(*row_shape, cols)
        return x @ (matrix.swapaxes(-1, -2) if transpose else matrix)
    codes, scales, biases = (part.reshape(*row_shape, -1) for part in _affine(w, step))
    return mx.quantized_matmul(x, codes, scales, biases, transpose=transpose, group_size=step, bits=encoding.bits)


def _affine(w: Packed, step: int) -> tuple[mx.array, mx.array, mx.array]:
    """MLX's form, with a scale and a bias for every `step` columns. Keeping the biases would cost 48 expert slots."""
    encoding, scales = w.placement.encoding, _scales(w, 1, step)
    biases = _scales(w, 2, step) if encoding.kind == "affine" else scales * -(1 << encoding.bits - 1)
    return _codes(w), scales, biases


def _codes(w: Packed) -> mx.array:
    rows, cols, encoding, _ = w.placement
    codes = _part(w, 0, rows * cols * encoding.bits // 32, mx.uint32).reshape(rows, -1)
    return codes ^ mx.array(SIGN_BITS, mx.uint32) if encoding.signed else codes


def _scales(w: Packed, part: int, step: int) -> mx.array:
    rows, cols, (_, _, group, dtype, _), _ = w.placement
    scales = _part(w, part, rows * -(-cols // group), MX_DTYPES[dtype]).reshape(rows, -1).astype(mx.float32)
    return scales if step == group else mx.repeat(scales, group // step, axis=1)[:, : cols // step]


def _part(w: Packed, part: int, count: int, dtype: mx.Dtype) -> mx.array:
    first = w.placement.offsets[part] // 4
    values = w.words[first : first + -(-count * dtype.size // 4)].view(dtype)
    return values if values.size == count else values[:count]
