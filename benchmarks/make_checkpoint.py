"""Writes a checkpoint of random weights with GLM-5.2's true geometry.

    python -m benchmarks.make_checkpoint slice FOLDER    1 dense and 3 MoE layers, 17 GB: for speed
    python -m benchmarks.make_checkpoint full FOLDER     every layer, routed experts as holes, 12 GB: for memory

Random routers have no locality, so the cache hardly helps, and the text is meaningless.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np

from mlxglm.formats import names
from mlxglm.formats.config import Config, parse_config
from mlxglm.hub.locate import DEMO_FOLDER

OFFICIAL_CONFIG = Path(__file__).resolve().parents[1] / "tests/fixtures/glm-5.2-config.json"
SLICE = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "indexer_types": ["full", "shared", "shared", "shared"],
    "num_nextn_predict_layers": 0,
    "vocab_size": 8192,
    "eos_token_id": [8191],
    "pad_token_id": 8191,
}
RANDOM = np.random.default_rng(0)
CHUNK = 1 << 23
# Nibbles from 1 to 15 have mean zero as int4, and nearly so in pairs as int8.
CODES = RANDOM.integers(1, 16, 8 * CHUNK, np.uint8) * 16 + RANDOM.integers(1, 16, 8 * CHUNK, np.uint8)

Stored = tuple[str, str, tuple[int, ...], float, float]  # dtype, name, shape, mean and spread of floats


def stored_tensors(shapes: names.Shapes, bits: int) -> Iterator[Stored]:
    """Scaled so that each product keeps the size of its input."""
    for name, shape in shapes.items():
        if len(shape) == 1:
            yield "F32", name, shape, float(name.endswith("weight")), 0.01
        elif names.is_router(name):
            yield "F32", name, shape, 0.0, shape[1] ** -0.5
        else:
            wide = bits == 8 or name in (names.EMBEDDING, names.HEAD)
            scale = shape[1] ** -0.5 / (70 if wide else 4.3)
            yield "U8", name, (prod(shape) // (1 if wide else 2),), 0.0, 0.0
            yield "F32", f"{name}.qs", (shape[0] if wide else prod(shape) // 64,), scale, scale / 10


def write_shard(path: Path, shapes: names.Shapes, bits: int, *, holes: bool = False) -> None:
    """In the order of the safetensors library, which gives each expert the two reads that it takes for real."""
    tensors, header, end = sorted(stored_tensors(shapes, bits)), {}, 0
    for dtype, name, shape, *_ in tensors:
        start, end = end, end + prod(shape) * (4 if dtype == "F32" else 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text = text.ljust(-(-len(text) // 8) * 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for dtype, _, shape, mean, spread in [] if holes else tensors:
            if dtype == "F32":
                file.write(RANDOM.standard_normal(shape, np.float32) * spread + mean)
                continue
            for done in range(0, shape[0], CHUNK):
                file.write(CODES[RANDOM.integers(7 * CHUNK) :][: min(CHUNK, shape[0] - done)])
        file.truncate(8 + len(text) + end)


def all_experts(c: Config, layer: int) -> names.Shapes:
    return {name: shape for e in range(c.experts) for name, shape in names.expert_shapes(c, layer, e).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["slice", "full"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder, full = arguments.folder, arguments.kind == "full"
    raw = json.loads(OFFICIAL_CONFIG.read_bytes()) | ({} if full else SLICE)
    c = parse_config(raw)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(raw))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(DEMO_FOLDER / name, folder / name)
    write_shard(folder / "out-00000.safetensors", names.main_shapes(c), 4)
    write_shard(folder / "out-idx-00000.safetensors", names.indexer_shapes(c), 8)
    for number, layer in enumerate(c.moe_layers, 1):
        write_shard(folder / f"out-{number:05}.safetensors", all_experts(c, layer), 4, holes=full)
    if full:
        write_shard(folder / "out-mtp-00000.safetensors", names.mtp_shapes(c), 8)
        write_shard(folder / "out-mtp-00001.safetensors", all_experts(c, c.layers), 8, holes=True)


if __name__ == "__main__":
    main()
