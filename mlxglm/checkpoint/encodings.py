"""How a matrix is stored. No published file names its encoding, so each is inferred from its tensors' sizes."""

from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Literal, NamedTuple

from mlxglm.checkpoint.shards import Extent, Tensor, build
from mlxglm.errors import CheckpointError

FLOATS = ("F32", "BF16", "F16")
COLIBRI_GROUPS = (16, 32, 48, 64, 96, 128, 192, 256)
AFFINE_GROUPS = (32, 64, 128)
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
USE_RECOMMENDED = "Run `mlxglm download` for a checkpoint that runs."


class Encoding(NamedTuple):
    """Codes `u` of `bits` bits fill each row from the low bits up, and `group` columns share a scale.

    symmetric  (u - 2^(bits-1)) * scale; with `signed`, u is two's complement instead. A row's last group may be short.
    affine     u * scale + bias
    float      plain values of `dtype`, with no scales
    """

    kind: Literal["symmetric", "affine", "float"]
    bits: int
    group: int  # the row's width when there is one scale a row
    dtype: str = "F32"  # of the scales and biases, or of a float matrix's values
    signed: bool = False


class Matrix(NamedTuple):
    rows: int
    cols: int
    encoding: Encoding
    parts: tuple[Extent, ...]  # weights, then scales and biases where the encoding has them

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def take_rows(self, first: int, count: int) -> "Matrix":
        rows, cols, encoding, whole = self
        parts = [
            build(Extent, (path, offset + first * (nbytes // rows), count * (nbytes // rows)))
            for path, offset, nbytes in whole
        ]
        return build(Matrix, (count, cols, encoding, tuple(parts)))

    def describe(self) -> str:
        kind, bits, group, dtype, _ = self.encoding
        if kind == "float":
            return dtype
        grouping = "per-row" if group == self.cols else f"g{group}"
        return f"int{bits} {grouping}" if kind == "symmetric" else f"MLX affine {bits}-bit g{group}"


def find_matrix(tensors: Mapping[str, Tensor], name: str, rows: int, cols: int) -> Matrix:
    """Raises KeyError with the name of a tensor that is absent."""
    weights = tensors[name]
    parts: tuple[Extent, ...] = (weights.extent,)
    encoding: Encoding | str
    if weights.dtype == "U8":
        scales = tensors[name + ".qs"]
        parts = (weights.extent, scales.extent)
        encoding = _symmetric(rows, cols, weights.extent.nbytes, scales.dtype, prod(scales.shape))
    elif weights.dtype == "U32":
        scales, biases = (tensors[name.removesuffix("weight") + part] for part in ("scales", "biases"))
        parts = (weights.extent, scales.extent, biases.extent)
        encoding = _affine(rows, cols, weights, scales, biases)
    elif weights.dtype in FLOATS and prod(weights.shape) == rows * cols:
        encoding = Encoding("float", weights.extent.nbytes * 8 // (rows * cols), cols, weights.dtype)
    elif weights.dtype == "F8_E4M3":
        raise CheckpointError(
            f"{weights.extent.path} holds FP8 weights, which do not stream. Run `mlxglm convert` on a local copy "
            "(`hf download` fetches one), or `mlxglm download` for a checkpoint that is ready to run."
        )
    else:
        encoding = f"an unknown encoding ({weights.dtype} {list(weights.shape)})"
    if isinstance(encoding, str):
        raise CheckpointError(
            f"{name} [{rows}, {cols}] in {weights.extent.path} has {encoding}, which mlxglm cannot run. "
            f"Check that config.json belongs to these shards. {USE_RECOMMENDED}"
        )
    return build(Matrix, (rows, cols, encoding, parts))


@cache
def _symmetric(rows: int, cols: int, nbytes: int, scale_dtype: str, scales: int) -> Encoding | str:
    """The encoding of a Colibri matrix, or the name of one that cannot run."""
    if scale_dtype == "F32" and cols % 16 == 0:
        if nbytes == rows * cols and scales == rows:
            return Encoding("symmetric", 8, cols, signed=True)
        # Where several groups give the same count, the usual 64 is the one that was meant.
        for group in (cols, 64, *COLIBRI_GROUPS):
            if nbytes == rows * cols // 2 and scales == rows * -(-cols // group):
                return Encoding("symmetric", 4, group)
    known = {
        rows * 98 * -(-cols // 256): "the E8/IQ3 encoding",
        rows * 24 * -(-cols // 64): "the int3 encoding",
        rows * -(-cols // 4): "the int2 encoding",
    }
    return known.get(nbytes, f"an unknown encoding ({nbytes:,} bytes with {scales:,} {scale_dtype} scales)")


def _affine(rows: int, cols: int, weights: Tensor, scales: Tensor, biases: Tensor) -> Encoding | str:
    if scales.dtype in FLOATS and (scales.dtype, scales.shape) == (biases.dtype, biases.shape):
        bits = [b for b in AFFINE_BITS if rows * cols * b == weights.extent.nbytes * 8]
        groups = [g for g in AFFINE_GROUPS if cols % g == 0 and rows * cols == g * prod(scales.shape)]
        if bits and groups:
            return Encoding("affine", bits[0], groups[0], scales.dtype)
    return f"an unknown encoding (U32 {list(weights.shape)} with {scales.dtype} scales {list(scales.shape)})"
