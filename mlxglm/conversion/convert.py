"""The official FP8 or BF16 checkpoint as a container: one shard at a time, in bounded memory, resumable."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from mlxglm.conversion.quantize import Recipe, plan_recipes
from mlxglm.conversion.writer import output_bytes, write_shard
from mlxglm.errors import CheckpointError
from mlxglm.formats import names
from mlxglm.formats.checkpoint import shard_fingerprint
from mlxglm.formats.config import Config
from mlxglm.formats.opening import holds_gguf, read_config
from mlxglm.formats.safetensors_folder import merge_tensors
from mlxglm.formats.shards import SOURCE_KEY, Extent, Tensor, read_extent, read_shard, shard_paths
from mlxglm.formats.strays import read_shards
from mlxglm.system.files import replacing, require_space, size_of, writing_in
from mlxglm.system.transfer import ShowProgress, Transfer, quiet

GROUPS = {"g64": 64, "row": None}
# config.json is written last of all, so that an unfinished folder cannot be taken for a model without MTP.
SIDE_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja", "config.json")


def convert(source: Path, out: Path, encoding: Literal["g64", "row"] = "g64", progress: ShowProgress = quiet) -> None:
    if holds_gguf(source):
        raise CheckpointError(f"{source} is a GGUF, which runs as it is. Give it to `mlxglm serve` or `mlxglm chat`.")
    config = read_config(source)
    shards = read_shards(config, source, shard_paths(source))
    plan = _plan_shards(config, merge_tensors(shards), GROUPS[encoding])
    if not (source / "tokenizer.json").is_file():
        raise CheckpointError(f"{source} has no tokenizer.json. Fetch it from the same repository first.")
    side_files = {
        name: read_extent(Extent(str(source / name), 0, size_of(source / name)))
        for name in SIDE_FILES
        if (source / name).is_file()
    }
    stamp = f"{hashlib.sha256(b''.join(map(shard_fingerprint, shards))).hexdigest()[:32]} as {encoding}"

    with writing_in(out):
        finished = _finished_shards(out, stamp)
        if not finished:
            _refuse_to_replace(out, side_files)
        wanted = {name: recipes for name, recipes in plan.items() if name not in finished}
        for name in wanted:
            (out / f".{name}.tmp").unlink(missing_ok=True)  # left by a run that was killed
        total, remainder = (sum(map(output_bytes, part.values())) for part in (plan, wanted))
        require_space(out, remainder, "choose a folder on another volume")
        transfer = Transfer("Converting", total, progress, done=total - remainder)
        for name, recipes in wanted.items():
            write_shard(out / name, recipes, stamp, read_extent, transfer)
        for name, data in side_files.items():
            if not (out / name).exists():
                with replacing(out / name) as file:
                    file.write(data)


def _plan_shards(c: Config, tensors: Mapping[str, Tensor], group: int | None) -> dict[str, list[Recipe]]:
    """Each source shard gives one shard to each family that it has tensors of. The MTP layer's indexer is left out."""
    main = names.main_shapes(c) | _expert_shapes(c, c.moe_layers)
    families = {"out": plan_recipes(tensors, main, bits=4, group=group)}
    mtp_prefix = names.layer_prefix(c.layers)
    if any(name.startswith(mtp_prefix) for name in tensors):
        families["out-mtp"] = plan_recipes(tensors, names.mtp_shapes(c) | _expert_shapes(c, (c.layers,)), bits=8)
    if any(name in tensors for name in names.indexer_shapes(c)):
        families["out-idx"] = plan_recipes(tensors, names.indexer_shapes(c), bits=8)

    plan: dict[str, list[Recipe]] = {}
    for family, recipes in families.items():
        by_source = defaultdict(list)
        for recipe in recipes:
            by_source[recipe.source.extent.path].append(recipe)
        plan |= {f"{family}-{n:05}.safetensors": by_source[path] for n, path in enumerate(sorted(by_source))}
    return plan


def _expert_shapes(c: Config, layers: tuple[int, ...]) -> names.Shapes:
    experts = (names.expert_shapes(c, layer, expert) for layer in layers for expert in range(c.experts))
    return {name: shape for shapes in experts for name, shape in shapes.items()}


def _finished_shards(out: Path, stamp: str) -> set[str]:
    paths = shard_paths(out)
    for path in paths:
        try:
            made_from = read_shard(path).metadata.get(SOURCE_KEY)
        except CheckpointError:
            raise CheckpointError(f"{path} is damaged. Delete it and run the same command again.") from None
        if made_from != stamp:
            raise CheckpointError(f"{path} is not from this source and encoding. Choose an empty folder.")
    return {path.name for path in paths}


def _refuse_to_replace(out: Path, side_files: Mapping[str, bytes]) -> None:
    for name, data in side_files.items():
        if (out / name).exists() and (out / name).read_bytes() != data:
            raise CheckpointError(f"{out} already has a different {name}. Choose an empty folder.")
