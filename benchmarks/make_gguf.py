"""Writes a GGUF of random weights, with the tensors and types of the published UD-IQ2_XXS.

python -m benchmarks.make_gguf slice FOLDER    blocks 0, 3, 4 and 75, whose experts are larger, 10 GB: for speed
python -m benchmarks.make_gguf full FOLDER     every block, routed experts as holes, 16 GB: for memory
"""

from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path

import gguf
import numpy as np

from benchmarks.common import parser_for
from mlxglm.encodings import KINDS
from mlxglm.encodings.source import trace
from mlxglm.ops.random_weights import random_blocks
from tests.checkpoint.gguf_files import Type, published_tensors, write_published

SLICE_BLOCKS = ("0", "3", "4", "75")
SLICE = {"block_count": 4, "nextn_predict_layers": 0, "leading_dense_block_count": 1, "vocab_size": 8192}
RANDOM = np.random.default_rng(0)


def random_matrix(name: str, dtype: Type, shape: tuple[int, ...]) -> bytes:
    """Centred on zero, and scaled so that a product keeps the size of its input."""
    spread = shape[-1] ** -0.5
    if dtype == Type.F32:
        return RANDOM.normal(name.endswith("norm.weight"), spread, shape).astype(np.float32).tobytes()
    kind = KINDS[dtype.name]
    blocks, fields = (
        random_blocks(RANDOM, kind, prod(shape) // kind.columns, 1),
        np.array(trace(kind).half_offsets) // 2,
    )

    def sample(*scales: float) -> np.ndarray:
        some = blocks[:256].copy()
        some.view(np.float16)[:, fields] = scales
        return gguf.dequantize(some, dtype)

    scales = np.array([1.0] if len(fields) == 1 else [1, -sample(1, 0).mean() / sample(0, 1).mean()])
    blocks.view(np.float16)[:, fields] = scales * spread / sample(*scales).std()
    return blocks.tobytes()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("kind", choices=["slice", "full"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    tensors, full = published_tensors(), arguments.kind == "full"

    def data(name: str, dtype: Type, shape: tuple[int, ...]) -> Callable[[], Iterator[bytes]]:
        count = 0 if full and "_exps" in name else prod(shape[:-2])
        return lambda: (random_matrix(name, dtype, shape[-2:]) for _ in range(count))

    kept = {}
    for name, (dtype, shape, _, _) in tensors.items():
        top, block, rest = [*name.split(".", 2), ""][:3]
        if top != "blk":
            kept[name] = dtype, (SLICE["vocab_size"], shape[1]) if len(shape) == 2 else shape, 2, 0
        elif block in SLICE_BLOCKS:
            kept[f"blk.{SLICE_BLOCKS.index(block)}.{rest}"] = dtype, shape, 2, 0
    write_published(arguments.folder, tensors if full else kept, {} if full else SLICE, data)


if __name__ == "__main__":
    main()
