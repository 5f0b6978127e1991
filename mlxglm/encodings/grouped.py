"""The encodings of safetensors checkpoints: plain floats, and integers whose scales are in tensors of their own."""

from mlxglm.encodings.kind import Affine, Block, Kind, Run, Value, kind


def _floats(dtype: str, width: int) -> Kind:
    @kind(dtype, 8, 8 * width)
    def floats(b: Block, piece: Value, run: Value) -> Run:
        return Run(b.floats(dtype))

    return floats


def _symmetric(name: str, bits: int, *, signed: bool = False) -> Kind:
    zero = 1 << bits - 1

    @kind(name, 16, 2 * bits, group_tensors=1, affine=Affine(bits, zero, signed))
    def symmetric(b: Block, piece: Value, run: Value) -> Run:
        return Run(b.packed(bits * run, bits, 0 if signed else zero, signed=signed), b.group()[0])

    return symmetric


def _affine(bits: int) -> Kind:
    @kind(f"affine{bits}", 32, 4 * bits, group_tensors=2, affine=Affine(bits, None))
    def affine(b: Block, piece: Value, run: Value) -> Run:
        return Run(b.packed(bits * run, bits), *b.group())

    return affine


FLOATS = {dtype: _floats(dtype, width) for dtype, width in (("F32", 4), ("BF16", 2), ("F16", 2))}
INT4 = _symmetric("int4", 4)
INT8 = _symmetric("int8", 8, signed=True)
UINT8 = _symmetric("uint8", 8)  # int8 with its sign bits flipped, as it is kept in memory
AFFINE = {bits: _affine(bits) for bits in (2, 3, 4, 5, 6, 8)}
