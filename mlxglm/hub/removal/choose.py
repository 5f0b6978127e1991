"""Which stored model a name means, when it is to be removed."""

import os
import re
from pathlib import Path

from mlxglm.errors import CheckpointError
from mlxglm.formats.gguf.builds import has_gguf_suffix, part_paths
from mlxglm.formats.opening import folder_of, holds_gguf, location_of
from mlxglm.formats.shards import shard_paths
from mlxglm.hub import locate
from mlxglm.hub.inventory import (
    StoredModel,
    describe_download,
    manifest_locations,
)
from mlxglm.hub.locate import real_location
from mlxglm.hub.manifest import (
    builds_with_manifests,
)
from mlxglm.hub.names import full_name


def model_named(name: str, models: list[StoredModel]) -> StoredModel:
    """Stricter than `locate`, so that a command that is run twice can never reach a second model."""
    name = full_name(name)
    if name == locate.DEMO:
        raise CheckpointError("demo comes with mlxglm, and cannot be removed.")
    if locate.is_hub_id(name):
        matches = [model for model in models if model.hub_id == name] or [m for m in models if _is_build(name, m)]
    else:
        matches = _at_path(Path(name).expanduser(), models) if name else []
    if len(matches) > 1:
        choices = "".join(f"\n  {model.name}" for model in matches)
        raise CheckpointError(f"{name} may mean {len(matches)} models. Name the one to remove:{choices}")
    if matches:
        return matches[0]
    if name and os.path.lexists(Path(name).expanduser()):
        raise CheckpointError(f"{name} is not a download of mlxglm's, so it deletes nothing there.")
    raise CheckpointError(f"{name} has not been downloaded. `mlxglm models list` shows the names.")


def _is_build(name: str, model: StoredModel) -> bool:
    """A piece of a build's name counts only if it is a whole type: Q2_K means neither Q2_K_XL nor UD-Q2_K."""
    (repo_id, wanted), (own_repo, build) = locate.split_model(name), locate.split_model(model.hub_id or "")
    if repo_id != own_repo or build is None:
        return False
    piece = rf"(?<![a-z\d])(?<!ud-){re.escape(wanted or build)}(?![a-z\d]|_[a-z\d]{{1,3}}(?![a-z\d]))"
    return re.search(piece, build, re.IGNORECASE) is not None


def _at_path(path: Path, models: list[StoredModel]) -> list[StoredModel]:
    """A download that has been moved is in no list, but its manifest went with it."""
    real = real_location(part_paths(path)[0] if has_gguf_suffix(path) else path)
    if listed := [model for model in models if real_location(model.location) == real and model.is_download]:
        return listed
    here = [each for each in manifest_locations(folder_of(real)) if real in (each, each.parent)]
    here += [first for inner in sorted(real.glob("[!.]*/")) for first in builds_with_manifests(inner)]
    if len(here) == 1 and here != [real]:  # The folder may also hold a checkpoint of the user's, which it then means.
        meant = location_of(real)
        here = [] if meant != here[0] and (holds_gguf(meant) or shard_paths(meant)) else here
    return [describe_download(each) for each in here] or [m for m in models if real_location(m.location) == real]
