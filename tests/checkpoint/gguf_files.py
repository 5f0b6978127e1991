"""GGUF files for tests, read and written by the gguf package."""

import csv
from functools import cache
from math import prod

import gguf
import numpy as np

from tests.paths import CHECKPOINTS, FIXTURES

MINI = CHECKPOINTS["mini-gguf"]
PARTS = sorted(MINI.glob("*.gguf"))
Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType


@cache
def mini():
    """Its keys as (value, type, type of the elements), and its tensors as (type, shape, bytes)."""
    fields = gguf.GGUFReader(PARTS[0]).fields.items()
    keys = {k: (f.contents(), *[*f.types, None][:2]) for k, f in fields if not k.startswith(("GGUF.", "split."))}
    tensors = [t for part in PARTS[1:] for t in gguf.GGUFReader(part).tensors]
    return keys, {t.name: (t.tensor_type, tuple(map(int, t.shape[::-1])), t.data.tobytes()) for t in tensors}


def write_mini(path, keys=None, tensors=None):
    """The tiny model as one file. A key's value may come with its types, and None removes a key or a tensor."""
    return write(path, mini()[0] | (keys or {}), mini()[1] | (tensors or {}))


def write(path, keys, tensors):
    """A tensor without bytes is a hole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    out = gguf.GGUFWriter(path, "")
    out.kv_data[0].clear()
    for key, entry in keys.items():
        if entry is not None:
            out.add_key_value(key, *(entry if isinstance(entry, tuple) else (entry, Value.get_type(entry))))
    for name, (kind, shape, _) in tensors.items():
        out.add_tensor_info(name, shape, np.dtype(np.float32), size_of(kind, shape), kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    with path.open("r+b") as file:
        file.seek(0, 2)
        for kind, shape, data in tensors.values():
            file.seek(-file.tell() % 32, 1)
            file.write(data)
            file.seek(size_of(kind, shape) - len(data), 1)
        file.truncate()
    return path


def size_of(kind, shape):
    columns, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return prod(shape) // columns * nbytes


def write_published(folder):
    """The tensors and parts of UD-IQ2_XXS, all holes. Returns the first part and the published offsets."""
    with (FIXTURES / "glm-5.2-UD-IQ2_XXS.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    counts = {
        **{"block_count": 79, "context_length": 1048576, "embedding_length": 6144, "vocab_size": 154880},
        **{"feed_forward_length": 12288, "expert_feed_forward_length": 2048, "leading_dense_block_count": 3},
        **{"expert_count": 256, "expert_used_count": 8, "rope.dimension_count": 64, "attention.head_count": 64},
        **{"attention.key_length_mla": 256, "attention.value_length_mla": 256, "attention.q_lora_rank": 2048},
        **{"attention.kv_lora_rank": 512, "attention.indexer.head_count": 32, "attention.indexer.key_length": 128},
        **{"attention.indexer.top_k": 2048, "attention.indexer.types": None},
    }
    for part in range(1, 7):
        keys = mini()[0] | {f"glm-dsa.{key}": count for key, count in counts.items()} if part == 1 else {}
        keys |= {"split.no": (part - 1, Value.UINT16), "split.tensors.count": len(rows)}
        keys |= {"split.count": (6, Value.UINT16)}
        own = [row for row in rows if int(row["part"]) == part]
        tensors = {r["name"]: (Type[r["type"]], tuple(map(int, r["dims"].split("x")[::-1])), b"") for r in own}
        write(folder / f"full-{part:05}-of-00006.gguf", keys, tensors)
    return folder / "full-00001-of-00006.gguf", {row["name"]: int(row["offset"]) for row in rows}
