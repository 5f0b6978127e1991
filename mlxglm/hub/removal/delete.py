"""Carrying out a removal. The manifest goes last, so the same command finishes one that was killed."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from mlxglm.errors import CheckpointError, DownloadError
from mlxglm.formats.opening import folder_of
from mlxglm.hub import locate
from mlxglm.hub.default_model import save_default
from mlxglm.hub.fetched import fetched_files, identity_of
from mlxglm.hub.hashes import record_path
from mlxglm.hub.in_use import exclusive_use, in_use_error
from mlxglm.hub.inventory import (
    is_link_of,
    stored_models,
)
from mlxglm.hub.locate import blobs_of
from mlxglm.hub.manifest import (
    Fetched,
    manifest_path,
    read_manifest,
)
from mlxglm.hub.removal.plan import SHARED, Removal, folders_sharing, neighbours_of, removal_of
from mlxglm.system.files import is_locked, writing_in
from mlxglm.system.stamps import stamp_of


def remove(agreed: Removal) -> Removal:
    """Looks again under the locks, and deletes what is still right to delete of what was agreed."""
    model = agreed.model
    folder, blobs = folder_of(model.location), blobs_of(model.location)
    try:
        with exclusive_use(model.name, model.location):
            with ExitStack() as writing:
                for each in () if model.is_absent else (folder, *folders_sharing(model.location)):
                    writing.enter_context(writing_in(each))
                removal = removal_of(model, stored_models())
                if any(map(is_locked, removal.contents)):
                    raise in_use_error(model.name)
                if not set(removal.files) <= set(agreed.files):
                    raise CheckpointError(f"{folder} has changed meanwhile, so nothing was deleted. Run this again.")
                _delete(removal)
            if not model.is_absent:
                _remove_empty(folder, blobs)
            for link in locate.download_links():
                if is_link_of(link, model.hub_id or "") and os.path.realpath(link) == os.path.realpath(folder):
                    link.unlink()
    except OSError as error:
        raise DownloadError(f"Cannot change {error.filename}: {error.strerror}. Put that right, and retry.") from None
    return removal


def _delete(removal: Removal) -> None:
    """It writes nothing before it has made room, since the disk may be full."""
    location = removal.model.location
    manifest = None if removal.model.is_absent else read_manifest(location)
    fetched = set(fetched_files(location, manifest).values()) if manifest else set()
    if removal.unsets_default:
        save_default(None)
    for path in removal.files:
        record = None if path.is_symlink() or path.stat().st_nlink > 1 else record_path(stamp_of(path))
        path.unlink()
        if record:
            with suppress(OSError):
                record.unlink()
        if path.parent != folder_of(location) and path.parent.parent.name == "overlays":
            _remove_folders([path.parent])
    if manifest:
        _hand_over(location, fetched & {identity_of(path) for path, why in removal.left.items() if why == SHARED})
        manifest_path(location).unlink()


def _hand_over(location: Path, shared: set[Fetched]) -> None:
    """A file that we fetched and must leave becomes the other download's, so that it goes with the last of them."""
    for neighbour, other in neighbours_of(location).items():
        folder, fetched = folder_of(neighbour), fetched_files(neighbour, other)
        paths = [folder / name for name in other.files if name in fetched or other.fetched is None]
        if taken := {path.name: own for path in paths if path.exists() and (own := stamp_of(path)[:3]) in shared}:
            other.fetched = fetched | taken
            other.write(neighbour, keep_time=True)


def _remove_empty(folder: Path, blobs: Path | None) -> None:
    if blobs is None:
        _remove_folders([folder])
    else:
        inside = [each for each in (folder, *folder.parents) if each.is_relative_to(blobs.parent / "snapshots")]
        _remove_folders(inside)
        if not inside[-1].exists():
            _remove_folders([blobs, blobs.parent])


def _remove_folders(folders: Iterable[Path]) -> None:
    """Those that are empty, except the working directory."""
    for folder in folders:
        with suppress(OSError):
            if not folder.samefile("."):
                folder.rmdir()
