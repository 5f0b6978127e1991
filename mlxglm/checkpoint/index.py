"""A checkpoint's contents, checked from its headers before anything is allocated."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from mlxglm.checkpoint import names
from mlxglm.checkpoint.config import Config, parse_config, read_json_object
from mlxglm.checkpoint.layout import Layout, lay_out
from mlxglm.checkpoint.locate import overlay_folder
from mlxglm.checkpoint.matrices import USE_RECOMMENDED, Matrix, find_matrix
from mlxglm.checkpoint.shards import (
    FETCH_AGAIN,
    Extent,
    Shard,
    Tensor,
    collector_paused,
    read_extent,
    read_shard,
    shard_paths,
)
from mlxglm.encodings import Kind
from mlxglm.encodings.ggml import e8
from mlxglm.encodings.grouped import FLOATS
from mlxglm.errors import CheckpointError

HASHED_WHOLE_BYTES = 16 << 20


class Checkpoint:
    """Either a Colibri container or the layout that mlx-lm writes. Every tensor that the model needs is present."""

    @collector_paused()
    def __init__(self, folder: Path, raw_config: Mapping[str, Any], shards: Sequence[Shard]) -> None:
        """Reads no file, so the shards may be the headers of a remote repository."""
        self.folder, self.shards = folder, shards
        self.config: Config = parse_config(raw_config, str(folder / "config.json"))
        _refuse_other_modes(folder, raw_config)
        self.tensors = merge_tensors(shards)
        self.matrices: dict[str, Matrix] = {}  # all but the routed experts
        self.vectors: dict[str, Tensor] = {}
        self.experts: dict[int, list[tuple[Matrix, ...]]] = {}  # layer -> gate, up and down of each expert
        self._declared = _declared_formats(shards)

        c = self.config
        mtp_prefix = names.layer_prefix(c.layers)
        self.has_mtp = any(name.startswith(mtp_prefix) for name in reversed(self.tensors))
        self.has_indexer = any(name in self.tensors for name in names.indexer_shapes(c))
        self._add_family("out", names.main_shapes(c), c.sparse_layers)
        if self.has_mtp:
            self._add_family("out-mtp", names.mtp_shapes(c), [c.layers])
        if self.has_indexer:
            self._add_family("out-idx", names.indexer_shapes(c), [])

    @cached_property
    def expert_layouts(self) -> dict[int, list[Layout]]:
        with collector_paused():
            return {layer: [lay_out(expert) for expert in experts] for layer, experts in self.experts.items()}

    @cached_property
    def kinds(self) -> set[Kind]:
        """Of the matrices that are multiplied, which are all but the embedding."""
        routed = {matrix.encoding.kind for layer in self.experts.values() for expert in layer for matrix in expert}
        return routed | {matrix.encoding.kind for name, matrix in self.matrices.items() if name != names.EMBEDDING}

    @property
    def mtp_is_broken(self) -> bool:
        """One int4 scale a row rounds the embedding half of `eh_proj` to zero, and almost no draft is accepted."""
        eh_proj = self.matrices.get(f"{names.layer_prefix(self.config.layers)}eh_proj.weight")
        return eh_proj is not None and eh_proj.is_per_row_int4

    def identity(self, *, on_any_disk: bool = False) -> str:
        """Changes when the config or the weights do.

        A large shard counts by its header, samples of its bytes and its modification time. `on_any_disk` leaves
        out the time, so that copies agree.
        """
        digest = hashlib.sha256(json.dumps(vars(self.config), sort_keys=True).encode())
        for shard in self.shards:
            digest.update(shard_fingerprint(shard))
            if shard.nbytes > HASHED_WHOLE_BYTES and not on_any_disk:
                digest.update(str(shard.path.stat().st_mtime_ns).encode())
        return digest.hexdigest()

    def _add_family(self, family: str, shapes: names.Shapes, sparse_layers: Iterable[int]) -> None:
        try:
            for name, shape in shapes.items():
                self._add(name, shape)
            for layer in sparse_layers:
                self.experts[layer] = self._find_experts(layer)
        except KeyError as absent:
            raise CheckpointError(
                f"{self.folder} lacks the tensor {absent.args[0]}: {_likely_missing(self.shards, family)} is missing "
                f"or incomplete. {FETCH_AGAIN}"
            ) from None

    def _add(self, name: str, shape: tuple[int, ...]) -> None:
        c = self.config
        if len(shape) == 1:
            vector = self.vectors[name] = self.tensors[name]
            if vector.dtype not in FLOATS or prod(vector.shape) != shape[0]:
                raise CheckpointError(
                    f"{name} in {vector.extent.path} is {vector.dtype} {list(vector.shape)}, but config.json calls for "
                    f"{shape[0]} floats. Check that config.json belongs to these shards."
                )
        elif name.endswith("kv_b_proj.weight") and (embed_q := name.replace("kv_b_proj", "embed_q")) in self.tensors:
            self._add(embed_q, (c.heads * c.kv_rank, c.nope_dim))
            self._add(name.replace("kv_b_proj", "unembed_out"), (c.heads * c.value_dim, c.kv_rank))
        else:
            self.matrices[name] = self._find(name, *shape)

    def _find(self, name: str, rows: int, cols: int) -> Matrix:
        matrix = find_matrix(self.tensors, name, rows, cols)
        if (declared := self._declared.get(name)) is not None and declared not in _format_names(matrix):
            raise CheckpointError(
                f"{matrix.parts[0].path} declares {name} as {declared!r}, but its sizes say {matrix.describe()}. "
                + USE_RECOMMENDED
            )
        return matrix

    def _find_experts(self, layer: int) -> list[tuple[Matrix, ...]]:
        c = self.config
        stacked = names.mlp_shapes(f"{names.layer_prefix(layer)}mlp.switch_mlp.", c.hidden, c.expert_width)
        if any(name in self.tensors for name in stacked):
            stacks = [(self._find(name, c.experts * rows, cols), rows) for name, (rows, cols) in stacked.items()]
            return [tuple(stack.take_rows(e * rows, rows) for stack, rows in stacks) for e in range(c.experts)]
        at = f"{names.layer_prefix(layer)}mlp.experts."
        shapes = names.mlp_shapes(".", c.hidden, c.expert_width).items()
        return [
            tuple([self._find(f"{at}{expert}{name}", rows, cols) for name, (rows, cols) in shapes])
            for expert in range(c.experts)
        ]


@collector_paused()
def open_checkpoint(folder: Path) -> Checkpoint:
    """The checkpoint in `folder`, with the indexer overlay that was stored for it elsewhere, if it needs one."""
    raw_config = read_json_object(folder / "config.json")
    config = parse_config(raw_config, str(folder / "config.json"))
    shards = [read_shard(path) for path in shard_paths(folder)]
    if not shards:
        raise CheckpointError(f"{folder} holds no .safetensors files. Run `mlxglm download` to fetch the weights.")
    return Checkpoint(folder, raw_config, [*shards, *map(read_shard, overlay_paths(config, shards))])


def overlay_paths(config: Config, shards: Sequence[Shard]) -> list[Path]:
    """The shards outside a checkpoint's folder that belong to it."""
    return [] if holds_indexer(config, shards) else shard_paths(overlay_folder(identifying_tensors(config, shards)))


def holds_indexer(config: Config, shards: Iterable[Shard]) -> bool:
    """Any of it, that is."""
    indexer = names.indexer_shapes(config).keys()
    return not all(indexer.isdisjoint(shard.tensors.keys()) for shard in shards)


def identifying_tensors(config: Config, shards: Sequence[Shard]) -> dict[str, Tensor]:
    found = ((name, shard.tensors.get(name)) for name in names.identifying(config) for shard in shards)
    return {name: tensor for name, tensor in found if tensor is not None and tensor.dtype in FLOATS}


def merge_tensors(shards: Iterable[Shard]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if not tensors.keys().isdisjoint(shard.tensors):
            repeated = min(tensors.keys() & shard.tensors.keys())
            raise CheckpointError(
                f"{repeated} is in both {tensors[repeated].extent.path} and {shard.path}. "
                "Move the file that does not belong out of the folder."
            )
        tensors |= shard.tensors
    return tensors


def shard_fingerprint(shard: Shard) -> bytes:
    """Of every byte of a small shard, and of the header and eight spread samples of a large one."""
    digest, path = hashlib.sha256(shard.header_sha256.encode()), str(shard.path)
    if shard.nbytes <= HASHED_WHOLE_BYTES:
        digest.update(read_extent(Extent(path, 0, shard.nbytes)))
    else:
        for eighth in range(1, 9):
            digest.update(read_extent(Extent(path, shard.nbytes * eighth // 8 - 4096, 4096)))
    return digest.digest()


def _refuse_other_modes(folder: Path, raw_config: Mapping[str, Any]) -> None:
    # `quantization` is MLX's key. `quantization_config` is not read: containers inherit a wrong one from their source.
    quantization = raw_config.get("quantization")
    if isinstance(quantization, dict):
        for entry in (quantization, *quantization.values()):
            if isinstance(entry, dict) and entry.get("mode", "affine") != "affine":
                raise CheckpointError(
                    f"{folder / 'config.json'} uses MLX's {entry['mode']} mode, and mlxglm streams only affine. "
                    + USE_RECOMMENDED
                )


def _declared_formats(shards: Iterable[Shard]) -> dict[str, Any]:
    """The format names that newer Colibri converters stamp on their tensors."""
    declared: dict[str, Any] = {}
    for shard in shards:
        try:
            declared |= json.loads(shard.metadata.get("colibri.fmt", "{}"))
        except (ValueError, TypeError):
            raise CheckpointError(f"{shard.path} has a damaged colibri.fmt entry. {FETCH_AGAIN}") from None
    return declared


def _format_names(matrix: Matrix) -> tuple[str, ...]:
    kind, group, _ = matrix.encoding
    if not kind.group_tensors:
        return ("e8-iq3-lattice" if kind is e8 else kind.name.lower(),)
    # A single group is both.
    return (f"{kind.name}-row", f"{kind.name}-grouped") if group == matrix.cols else (f"{kind.name}-grouped",)


def _likely_missing(shards: Iterable[Shard], family: str) -> str:
    """Nothing lists a container's shards, but they are numbered without gaps."""
    present = {shard.path.name for shard in shards}
    expected: list[str] = []
    for name in present:
        if match := re.fullmatch(r"model-\d{5}-of-(\d{5})\.safetensors", name):
            expected = [f"model-{n:05}-of-{match[1]}.safetensors" for n in range(1, int(match[1]) + 1)]
            break
    else:
        numbers = [int(m[1]) for name in present if (m := re.fullmatch(rf"{family}-(\d{{5}})\.safetensors", name))]
        last = max(numbers, default=-1)
        has_gap = len(numbers) <= last
        expected = [f"{family}-{n:05}.safetensors" for n in range(last + (1 if has_gap else 2))]
    absent = [name for name in expected if name not in present]
    if not absent:
        return "a shard"
    return ", ".join(absent[:4]) + (f" (and {len(absent) - 4} more)" if len(absent) > 4 else "")
