"""A checkpoint's matrices. No safetensors file names their encodings, so each is inferred from its tensors' sizes."""

from collections.abc import Mapping
from functools import cache
from math import prod
from typing import NamedTuple

from mlxglm.encodings import KINDS, Encoding, Kind
from mlxglm.encodings.ggml import e8
from mlxglm.encodings.grouped import AFFINE, FLOATS, INT4, INT8
from mlxglm.errors import CheckpointError
from mlxglm.formats.shards import Extent, Tensor, build

COLIBRI_GROUPS = (16, 32, 48, 64, 96, 128, 192, 256)
AFFINE_GROUPS = (32, 64, 128)
USE_RECOMMENDED = "Run `mlxglm download` for a checkpoint that runs."
_E8 = Encoding(e8)


class Matrix(NamedTuple):
    rows: int
    cols: int
    encoding: Encoding
    parts: tuple[Extent, ...]  # weights, then scales and biases where the encoding has them

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def split(self, count: int) -> list["Matrix"]:
        """Cuts the matrix into that many equal runs of rows."""
        rows, cols, encoding, whole = self
        runs = [
            [build(Extent, (path, start, nbytes // count)) for start in range(offset, offset + nbytes, nbytes // count)]
            for path, offset, nbytes in whole
        ]
        return [build(Matrix, (rows // count, cols, encoding, parts)) for parts in zip(*runs, strict=True)]

    @property
    def is_per_row_int4(self) -> bool:
        return self.encoding == Encoding(INT4, self.cols)

    def describe(self) -> str:
        kind, group, _ = self.encoding
        if not kind.affine:
            return kind.name
        if kind.affine.zero is None:
            return f"MLX affine {kind.affine.bits}-bit g{group}"
        return f"{kind.name} per-row" if group == self.cols else f"{kind.name} g{group}"


def find_matrix(tensors: Mapping[str, Tensor], name: str, rows: int, cols: int) -> Matrix:
    """Infers a matrix's encoding from its tensors. Raises KeyError with the name of one that is absent."""
    weights = tensors[name]
    parts: tuple[Extent, ...] = (weights.extent,)
    encoding: Encoding | str
    if weights.dtype == "U8":
        scales = tensors[name + ".qs"]
        encoding = _colibri(rows, cols, weights.extent.nbytes, scales.dtype, prod(scales.shape))
        if encoding != _E8:
            parts = (weights.extent, scales.extent)
    elif weights.dtype == "U32":
        scales, biases = (tensors[name.removesuffix("weight") + part] for part in ("scales", "biases"))
        parts = (weights.extent, scales.extent, biases.extent)
        encoding = _affine(rows, cols, weights, scales, biases)
    elif (kind := KINDS.get(weights.dtype)) and _fills(kind, weights, rows, cols):
        encoding = Encoding(kind)
    elif kind:
        encoding = f"the shape {list(weights.shape)} in {kind}"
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
            f"{mismatch_cure(weights)} {USE_RECOMMENDED}"
        )
    return build(Matrix, (rows, cols, encoding, parts))


def mismatch_cure(tensor: Tensor) -> str:
    if tensor.extent.path.endswith(".safetensors"):
        return "Check that config.json belongs to these shards."
    return "Check that all the parts are from one build."


def _fills(kind: Kind, weights: Tensor, rows: int, cols: int) -> bool:
    """Whether the tensor is that matrix, in a kind that needs no other tensor."""
    if kind.group_tensors or cols % kind.columns or (kind.is_block_quantized and weights.shape[-1:] != (cols,)):
        return False
    return weights.extent.nbytes == rows * Encoding(kind).row_bytes(cols)


@cache
def _colibri(rows: int, cols: int, nbytes: int, scale_dtype: str, scales: int) -> Encoding | str:
    """The encoding of a Colibri matrix, or the name of one that cannot run."""
    if scale_dtype == "F32" and cols % 16 == 0:
        if cols % e8.columns == 0 and nbytes == rows * _E8.row_bytes(cols) and scales == 1:  # That one is only a tag.
            return _E8
        if nbytes == rows * cols and scales == rows:
            return Encoding(INT8, cols)
        # Where several groups give the same count, the usual 64 is the one that was meant.
        for group in (cols, 64, *COLIBRI_GROUPS):
            if nbytes == rows * cols // 2 and scales == rows * -(-cols // group):
                return Encoding(INT4, group)
    known = {
        rows * 98 * -(-cols // 256): "the E8/IQ3 encoding with padded rows",
        rows * 24 * -(-cols // 64): "the int3 encoding",
        rows * -(-cols // 4): "the int2 encoding",
    }
    return known.get(nbytes, f"an unknown encoding ({nbytes:,} bytes with {scales:,} {scale_dtype} scales)")


def _affine(rows: int, cols: int, weights: Tensor, scales: Tensor, biases: Tensor) -> Encoding | str:
    if scales.dtype in FLOATS and (scales.dtype, scales.shape) == (biases.dtype, biases.shape):
        bits = [b for b in AFFINE if rows * cols * b == weights.extent.nbytes * 8]
        groups = [g for g in AFFINE_GROUPS if cols % g == 0 and rows * cols == g * prod(scales.shape)]
        if bits and groups:
            return Encoding(AFFINE[bits[0]], groups[0], scales.dtype)
    return f"an unknown encoding (U32 {list(weights.shape)} with {scales.dtype} scales {list(scales.shape)})"
