"""Safetensors headers: which tensors a shard holds, and where their bytes are.

The safetensors library maps whole files and hides offsets, and streaming needs the offsets alone.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FETCH_AGAIN = "Run `mlxglm download` again, or copy the file again."

DTYPES: dict[str, np.dtype[Any]] = {
    "U8": np.dtype(np.uint8),
    "U32": np.dtype(np.uint32),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F32": np.dtype(np.float32),
}


class Extent(NamedTuple):
    path: str
    offset: int
    nbytes: int


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    extent: Extent


@dataclass(frozen=True)
class Shard:
    path: Path
    nbytes: int
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    header_sha256: str


def header_length(path: Path, first_bytes: bytes, file_bytes: int) -> int:
    """The length of the JSON that follows a shard's first 8 bytes."""
    length = int.from_bytes(first_bytes[:8], "little")
    if first_bytes.startswith(b"version "):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `mlxglm download`.")
    if not 0 < length <= min(MAX_HEADER_BYTES, file_bytes - 8):
        raise CheckpointError(f"{path} is cut short or is not a safetensors file. {FETCH_AGAIN}")
    return length


def parse_shard(path: Path, header: bytes, file_bytes: int) -> Shard:
    """Check a header against the file's length. `path` need not exist, so this serves remote shards too."""
    start, where, tensors = 8 + len(header), str(path), {}
    end = start
    try:
        entries = json.loads(header, object_pairs_hook=_without_repeats)
        metadata = dict(entries.pop("__metadata__", None) or {})
        for name, entry in entries.items():
            dtype, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            if not 0 <= first <= last or (dtype in DTYPES and last - first != prod(shape) * DTYPES[dtype].itemsize):
                raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = Tensor(dtype, shape, Extent(where, start + first, last - first))
            end = max(end, start + last)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}). {FETCH_AGAIN}") from None
    if file_bytes != end:
        raise CheckpointError(f"{path} has {file_bytes:,} bytes where its header says {end:,}. {FETCH_AGAIN}")
    return Shard(path, file_bytes, tensors, metadata, hashlib.sha256(header).hexdigest())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a tensor is listed twice")
    return entries


def read_shard(path: Path) -> Shard:
    try:
        with path.open("rb") as file:
            file_bytes = os.fstat(file.fileno()).st_size
            header = file.read(header_length(path, file.read(8), file_bytes))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. {FETCH_AGAIN}") from None
    return parse_shard(path, header, file_bytes)


def shard_paths(folder: Path) -> list[Path]:
    # macOS leaves a `._NAME` beside each file on exFAT and network volumes.
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))


def read_extent(extent: Extent) -> bytes:
    with Path(extent.path).open("rb", buffering=0) as file:
        return os.pread(file.fileno(), extent.nbytes, extent.offset)


def read_tensor(tensor: Tensor) -> NDArray[Any]:
    """A small tensor's values, through the page cache."""
    return np.frombuffer(read_extent(tensor.extent), DTYPES[tensor.dtype]).reshape(tensor.shape)
