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
GLM_5_2 = {
    "block_count": 79,
    "context_length": 1048576,
    "embedding_length": 6144,
    "vocab_size": 154880,
    "feed_forward_length": 12288,
    "expert_feed_forward_length": 2048,
    "leading_dense_block_count": 3,
    "expert_count": 256,
    "expert_used_count": 8,
    "rope.dimension_count": 64,
    "attention.head_count": 64,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "attention.q_lora_rank": 2048,
    "attention.kv_lora_rank": 512,
    "attention.indexer.head_count": 32,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "attention.indexer.types": None,
}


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
    """A tensor's bytes may be a function that gives them in pieces. A tensor without bytes is a hole."""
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
            start = file.seek(-file.tell() % 32, 1)
            file.writelines(data() if callable(data) else [data])
            file.seek(start + size_of(kind, shape))
        file.truncate()
    return path


def size_of(kind, shape):
    columns, nbytes = gguf.GGML_QUANT_SIZES[kind]
    return prod(shape) // columns * nbytes


def published_tensors():
    """Those of UD-IQ2_XXS: type, shape, the number of the part, and the offset in it."""
    with (FIXTURES / "glm-5.2-UD-IQ2_XXS.tsv").open() as file:
        return {
            name: (Type[kind], tuple(map(int, dims.split("x")[::-1])), int(part), int(offset))
            for name, kind, dims, part, offset in list(csv.reader(file, delimiter="\t"))[1:]
        }


def write_published(folder, tensors, counts=None, data=lambda name, kind, shape: b""):
    """With GLM-5.2's keys, changed by `counts`, and the tiny tokenizer, padded. Returns the first part."""
    counts = GLM_5_2 | (counts or {})
    head = mini()[0] | {f"glm-dsa.{key}": n if n is None else (n, Value.UINT32) for key, n in counts.items()}
    padding = range(len(head["tokenizer.ggml.tokens"][0]), counts["vocab_size"])
    head["tokenizer.ggml.tokens"] = head["tokenizer.ggml.tokens"][0] + [f"[PAD{n}]" for n in padding]
    head["tokenizer.ggml.token_type"] = head["tokenizer.ggml.token_type"][0] + [5] * len(padding)
    parts = max(part for _, _, part, _ in tensors.values())
    for number in range(1, parts + 1):
        split = {"no": (number - 1, Value.UINT16), "tensors.count": len(tensors), "count": (parts, Value.UINT16)}
        keys = (head if number == 1 else {}) | {f"split.{key}": value for key, value in split.items()}
        own = {
            n: (kind, shape, data(n, kind, shape)) for n, (kind, shape, part, _) in tensors.items() if part == number
        }
        write(folder / f"random-{number:05}-of-{parts:05}.gguf", keys, own)
    return folder / f"random-00001-of-{parts:05}.gguf"
