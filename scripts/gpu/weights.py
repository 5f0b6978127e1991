"""Random weights on the GPU, and their values in float64. Block-quantized ones are decoded by the gguf package."""

from functools import cache

import gguf
import numpy as np
import torch

from mlxglm.encodings import Kind
from mlxglm.formats.layout import Placement
from mlxglm.ops.random_weights import random_blocks
from scripts.gpu import cases

POOL = 1 << 16  # distinct blocks, which a matrix repeats in random order. Decoding them all would take minutes.
ROWS_AT_ONCE = 16384


class Weights:
    def __init__(self, placements: list[Placement]) -> None:
        self.words = torch.randint(-(2**31), 2**31, (cases.word_count(placements),), dtype=torch.int32, device="cuda")
        self._picks: dict[Placement, torch.Tensor] = {}
        for placement in placements:
            rows, cols, (kind, _, _), _ = placement
            if kind.affine:
                typical = 2.0 ** (2 - kind.affine.bits) / cols**0.5
                self._part(placement, 1).view(torch.float32).uniform_(typical, 2 * typical)
            else:
                picks = self._picks[placement] = torch.randint(POOL, (rows, cols // kind.columns), device="cuda")
                self._part(placement, 0).copy_(_pool(kind)[0][picks].flatten(1))

    def values(self, placement: Placement, rows: slice = slice(None)) -> torch.Tensor:
        kind, group, _ = placement.encoding
        if not kind.affine:
            return _pool(kind)[1][self._picks[placement][rows]].flatten(1)
        codes, scales = self._part(placement, 0)[rows], self._part(placement, 1)[rows].view(torch.float32)
        if kind.affine.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1)
        values = codes.view(torch.int8).double() if kind.affine.signed else codes.double() - kind.affine.zero
        return (values.view(len(scales), -1, group) * scales[..., None]).flatten(1)

    def product(self, x: torch.Tensor, placement: Placement) -> torch.Tensor:
        panels = (slice(first, first + ROWS_AT_ONCE) for first in range(0, placement.rows, ROWS_AT_ONCE))
        return torch.cat([x.double() @ self.values(placement, rows).T for rows in panels], dim=1)

    def _part(self, placement: Placement, part: int) -> torch.Tensor:
        rows, nbytes = placement.rows, placement.row_bytes[part]
        return self.words.view(torch.uint8)[placement.offsets[part] :][: rows * nbytes].view(rows, nbytes)


@cache
def _pool(kind: Kind) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = random_blocks(np.random.default_rng(0), kind, POOL, 1e-4)
    if kind.name == "E8":
        values = gguf.dequantize(np.roll(blocks, 2, axis=1), gguf.GGMLQuantizationType.IQ3_XXS) / 2
    else:
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.name])
    return torch.from_numpy(blocks).cuda(), torch.from_numpy(values).cuda().double()
