"""Safetensors headers: which tensors a shard holds, and where their bytes are.

The safetensors library maps whole files and hides offsets, and streaming needs the offsets alone.
"""

import gc
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import CheckpointError, reporting
from mlxglm.system.stalls import before_opening
from mlxglm.system.uncached import read_uncached

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FETCH_AGAIN = (
    "Copy the file again, or run `mlxglm download REPO[:BUILD] --to FOLDER`, which fetches only what is wrong."
)
# The metadata of the shards that mlxglm writes.
VERSION_KEY, VERSION = "mlxglm.format", "1"
DIGEST_KEY = "mlxglm.sha256"  # of every byte after the header
SOURCE_KEY = "mlxglm.source"
INPUTS_KEY = "mlxglm.inputs"  # a hash of the source files that a converted shard was made from

WIDTHS = {"U8": 1, "U32": 4, "F8_E4M3": 1, "F16": 2, "BF16": 2, "F32": 4}  # bytes


class _Dtypes(dict[str, np.dtype[Any]]):
    """Importing ml_dtypes can take two seconds, so its types are looked up on first use."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        import ml_dtypes

        types: dict[str, type[np.generic]] = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
        return np.dtype(types[name])


DTYPES = _Dtypes(U8=np.dtype(np.uint8), U32=np.dtype(np.uint32), F16=np.dtype(np.float16), F32=np.dtype(np.float32))

# `build(Record, fields)` takes half the time of `Record(*fields)`, and the real checkpoint needs 450,000 records.
build = tuple.__new__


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
    """A safetensors file, or a part of a GGUF."""

    path: Path
    nbytes: int
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]
    header: Extent
    header_sha256: str


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a growing number of records again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
    start, where, tensors, spans = 8 + len(header), str(path), {}, []
    try:
        entries = json.loads(header)
        metadata = dict(entries.pop("__metadata__", None) or {})
        for name, entry in entries.items():
            dtype, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            if type(first + last) is not int or (dtype in WIDTHS and last - first != prod(shape) * WIDTHS[dtype]):
                raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = build(Tensor, (dtype, shape, build(Extent, (where, start + first, last - first))))
            spans.append((first, last))
        end = 0
        for first, last in sorted(spans):
            if not end == first <= last:
                raise ValueError("its tensors overlap or leave a gap, as when one is listed twice")
            end = last
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}). {FETCH_AGAIN}") from None
    if file_bytes != start + end:
        raise CheckpointError(f"{path} has {file_bytes:,} bytes where its header says {start + end:,}. {FETCH_AGAIN}")
    if (version := metadata.get(VERSION_KEY, VERSION)) != VERSION:
        raise CheckpointError(
            f"{path} has mlxglm's format {version}, and this release reads {VERSION}. Upgrade mlxglm."
        )
    return Shard(path, file_bytes, tensors, metadata, Extent(where, 8, len(header)), hashlib.sha256(header).hexdigest())


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """A block that opens and reads a shard. It refuses a pipe or a device, and puts a disk's errors into words."""
    with reporting(CheckpointError, f"Cannot read {path}", FETCH_AGAIN):
        before_opening(path)
        yield


def read_shard(path: Path) -> Shard:
    with reading(path), path.open("rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        return parse_shard(path, file.read(header_length(path, file.read(8), file_bytes)), file_bytes)


def shard_paths(folder: Path) -> list[Path]:
    # macOS leaves a `._NAME` beside each file on exFAT and network volumes.
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))


def read_extent(extent: Extent, *, cached: bool = True) -> bytes:
    with reading(extent.path):
        if cached:
            with Path(extent.path).open("rb") as file:
                file.seek(extent.offset)
                data = file.read(extent.nbytes)
        else:
            data = read_uncached(*extent)
    if len(data) != extent.nbytes:
        raise CheckpointError(f"{extent.path} has been cut short. {FETCH_AGAIN}")
    return data


def read_tensor(tensor: Tensor, read: Callable[[Extent], bytes] = read_extent) -> NDArray[Any]:
    """A small tensor's values, by default from a local file through the page cache."""
    return np.frombuffer(read(tensor.extent), DTYPES[tensor.dtype]).reshape(tensor.shape)
