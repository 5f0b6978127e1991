"""Which of a download's files a removal deletes, and why it leaves the others."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlxglm.errors import CheckpointError
from mlxglm.formats.opening import folder_of, holds_gguf, read_config
from mlxglm.formats.safetensors_folder import holds_indexer, identifying_tensors, overlay_folder
from mlxglm.formats.shards import SOURCE_KEY, read_shard, shard_paths
from mlxglm.formats.strays import OVERLAY_NAME
from mlxglm.hub import locate
from mlxglm.hub.default_model import saved_default
from mlxglm.hub.fetched import fetched_files, identity_of
from mlxglm.hub.in_use import in_use_error, is_in_use
from mlxglm.hub.inventory import (
    StoredModel,
    manifest_locations,
    stored_models,
    stored_overlays,
)
from mlxglm.hub.locate import blobs_of, real_location
from mlxglm.hub.manifest import (
    AWAITED,
    DIGEST,
    LINKED,
    MANIFEST_NAME,
    SIDE_SUFFIXES,
    Manifest,
    manifest_path,
    read_manifest,
)
from mlxglm.hub.removal.choose import model_named
from mlxglm.system.files import is_locked, require_volume
from mlxglm.system.stalls import watched
from mlxglm.system.stamps import stamp_of

# Why a file is left.
NOT_FETCHED = "not downloaded by mlxglm"
UNPROVEN = "with no proof that mlxglm downloaded them"
CHANGED = "changed or replaced since the download"
SHARED = "still needed by another copy or model"


@dataclass
class Removal:
    model: StoredModel
    files: list[Path] = field(default_factory=list)  # to delete, in this order
    left: dict[Path, str] = field(default_factory=dict)  # with the reason
    nbytes: int = 0
    unsets_default: bool = False

    @property
    def contents(self) -> list[Path]:
        return [path for path in self.files if not path.is_symlink()]


@watched
def plan_removal(name: str) -> Removal:
    """What removing that model would delete and leave. Raises if it is no download of ours, or is in use."""
    models = stored_models()
    model = model_named(name, models)
    if not model.is_download:
        raise CheckpointError(
            f"mlxglm did not download {model.location}, so it deletes nothing there. "
            + ("Use `hf cache rm`." if model.hub_id else "Delete it yourself if you are done with it.")
        )
    require_volume(model.location)
    try:
        removal = removal_of(model, models)
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}. Nothing was deleted.") from None
    if is_in_use(model.location, removal.contents):
        raise in_use_error(model.name)
    if not model.is_absent and not os.access(folder_of(model.location), os.W_OK):
        raise CheckpointError(f"{folder_of(model.location)} is read-only, so nothing was deleted. Make it writable.")
    return removal


def removal_of(model: StoredModel, models: list[StoredModel]) -> Removal:
    removal, location = Removal(model), model.location
    others = [other for other in models if real_location(other.location) != real_location(location)]
    if not model.is_absent:
        if (manifest := read_manifest(location)) is None:
            raise CheckpointError(
                f"{manifest_path(location)} cannot be read, and only it says which files mlxglm downloaded. Delete "
                "them yourself."
            )
        _sort_files(removal, manifest, others)
        _sort_partial_files(removal, manifest)
        _sort_overlays(removal, manifest, others)
        removal.nbytes = sum(path.stat().st_size for path in removal.contents)
        _note_strangers(removal)
    removal.unsets_default = _loses_default(removal, others)
    return removal


def _sort_files(removal: Removal, manifest: Manifest, others: list[StoredModel]) -> None:
    """Puts each of the manifest's files among those to delete or those to leave. A blob and its link are two."""
    location = removal.model.location
    folder, blobs, fetched = folder_of(location), blobs_of(location), fetched_files(location, manifest)
    neighbours = neighbours_of(location).items()
    listed_by_others = {folder_of(each) / name for each, other in neighbours for name in other.files}
    if manifest.fetched is None:  # A link to a blob that another download fetched is taken to be ours too.
        theirs = {identity for each, other in neighbours for identity in fetched_files(each, other).values()}
        present = (name for name in manifest.files if (folder / name).is_symlink() and (folder / name).exists())
        fetched = {name: LINKED for name in present if stamp_of(folder / name)[:3] in theirs} | fetched
    links, contents = [], set()
    for name in sorted({*manifest.files, *(fetched.keys() - {OVERLAY_NAME})}):
        path = content = folder / name
        if blobs and name in manifest.files:
            blob = blobs / manifest.files[name].digest
            content = blob if os.path.realpath(path) == str(blob) or not os.path.lexists(path) else path
        is_there, is_link = os.path.lexists(content), content != path and path.is_symlink()
        is_ours = is_there and name in fetched and identity_of(content) in fetched.values()
        if path in listed_by_others and is_there:
            removal.left[path] = SHARED
        elif is_ours or fetched.get(name) == LINKED or not is_there:
            links += [path] * (is_link and name in fetched)
            contents |= {content} if is_ours else set()
        elif os.path.lexists(path):
            unrecorded = UNPROVEN if manifest.fetched is None else NOT_FETCHED
            removal.left[path] = unrecorded if fetched.get(name, AWAITED) == AWAITED else CHANGED
    # A file stays if another snapshot or another model links to it, whoever made the link.
    paths = {shard for other in others for shard in other.shards} | set(
        blobs.parent.glob("snapshots/**/*") if blobs else ()
    )
    linked = {Path(os.path.realpath(path)) for path in paths - set(links) if path.is_symlink()}
    removal.left |= dict.fromkeys(sorted(contents & linked), SHARED)
    removal.files += [*sorted(contents - linked), *links]


def _sort_partial_files(removal: Removal, manifest: Manifest) -> None:
    """In a plain folder, also those of earlier revisions. In `blobs`, any others may be the Hub client's."""
    location = removal.model.location
    folder, blobs = folder_of(location), blobs_of(location)
    unfinished = (other for other in neighbours_of(location).values() if not other.checked.keys() >= other.files.keys())
    awaited = {file.digest for other in unfinished for file in other.files.values()}
    digests = {file.digest for file in manifest.files.values()}
    for path in sorted(blobs.glob("*.incomplete") if blobs else folder.glob(".*.incomplete")):
        digest = path.stem.removeprefix(".")
        if (digest in digests or (not blobs and DIGEST.fullmatch(digest))) and digest not in awaited:
            removal.files.append(path)
    names = [*manifest.files, manifest_path(location).name, *[OVERLAY_NAME] * (location == folder)]
    removal.files += filter(os.path.lexists, (folder / f".{name}.tmp" for name in dict.fromkeys(names)))


def _note_strangers(removal: Removal) -> None:
    """Whatever else is in the folder, except other downloads."""
    folder, known = folder_of(removal.model.location), set(removal.files)
    for location, other in neighbours_of(removal.model.location).items():
        known |= {location.parent, *(folder_of(location) / name for name in (*other.files, OVERLAY_NAME))}
    for path in sorted(set(folder.iterdir()) - known):
        is_download = Path(MANIFEST_NAME).stem in path.name or path.suffix == ".incomplete"
        if not is_download and not (os.access(path, os.X_OK) and path.is_dir() and manifest_locations(path)):
            removal.left.setdefault(path, NOT_FETCHED)


def _sort_overlays(removal: Removal, manifest: Manifest, others: list[StoredModel]) -> None:
    """Overlays go first, since it takes the shards to tell which one is theirs."""
    location = removal.model.location
    if holds_gguf(location):
        return
    beside, going = location / OVERLAY_NAME, set(removal.files)
    shards = [path for path in shard_paths(location) if path.name in manifest.files]
    is_still_usable = bool(shards) and going.isdisjoint(shards) and manifest.finished
    if OVERLAY_NAME not in manifest.files and OVERLAY_NAME in fetched_files(location, manifest) and _is_ours(beside):
        if is_still_usable:
            removal.left[beside] = SHARED
        else:
            removal.files.insert(0, beside)
    if not stored_overlays() or (apart := _overlay_of(location)) is None or not _is_ours(apart):
        return
    folders = [other for other in others if not locate.split_model(other.hub_id or "")[1]]
    users = [link.readlink() for link in apart.parent.iterdir() if link.is_symlink()]
    is_needed = (
        any(other.state == "not mounted" or _overlay_of(other.location) == apart for other in folders)
        or any(not user.exists() or _overlay_of(user) == apart for user in users if user != real_location(location))
        or is_locked(apart)
    )
    if is_needed or is_still_usable:
        removal.left[apart] = SHARED
    else:
        removal.files[:0] = [apart, *(link for link in apart.parent.iterdir() if link.is_symlink())]


def _is_ours(overlay: Path) -> bool:
    with suppress(CheckpointError):
        return not overlay.is_symlink() and "@" in read_shard(overlay).metadata.get(SOURCE_KEY, "")
    return False


def _overlay_of(folder: Path) -> Path | None:
    """Where this checkpoint's overlay is in the data folder, unless it has an indexer of its own."""
    shards = []
    for path in shard_paths(folder):
        with suppress(CheckpointError):
            shards.append(read_shard(path))
    with suppress(CheckpointError):
        if not holds_indexer(config := read_config(folder), shards):
            return overlay_folder(identifying_tensors(config, shards)) / OVERLAY_NAME
    return None


def folders_sharing(location: Path) -> list[Path]:
    """The other folders that may link to the same blobs."""
    snapshots = blobs.parent.glob("snapshots/*/") if (blobs := blobs_of(location)) else ()
    folders = {each.resolve() for top in snapshots for each in locate.build_folders(top)}
    return sorted(folders - {folder_of(location)})


def neighbours_of(location: Path) -> dict[Path, Manifest]:
    """The other downloads that may share files with this one."""
    folders = [folder_of(location), *folders_sharing(location)]
    others = (each for folder in folders for each in manifest_locations(folder) if each != location)
    return {each: manifest for each in others if (manifest := read_manifest(each))}


def _loses_default(removal: Removal, others: list[StoredModel]) -> bool:
    model = removal.model
    with suppress(CheckpointError):
        if default := saved_default():
            if default == model.hub_id:
                return all(other.hub_id != default for other in others)
            weights = (path for path in removal.files if path.suffix not in SIDE_SUFFIXES)
            return any(weights) and real_location(locate.find_location(default)) == real_location(model.location)
    return False
