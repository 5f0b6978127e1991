"""Is a checkpoint whole? If not, which files are at fault, and what repairs them?"""

import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlxglm.errors import CheckpointError, DownloadError
from mlxglm.formats.checkpoint import Checkpoint
from mlxglm.formats.config import read_json_object
from mlxglm.formats.gguf.builds import is_gguf, part_paths
from mlxglm.formats.gguf.chat_data import gguf_chat_data
from mlxglm.formats.gguf.model import assemble_gguf
from mlxglm.formats.opening import folder_of, holds_gguf, read_config, read_header
from mlxglm.formats.safetensors_folder import assemble_folder, overlay_paths
from mlxglm.formats.shards import DIGEST_KEY, FETCH_AGAIN, Shard, collector_paused, read_shard, shard_paths
from mlxglm.formats.strays import OVERLAY_NAME, is_stray, read_index, without_strays
from mlxglm.hub.hashes import HASHING_THREADS, digest_matches
from mlxglm.hub.locate import BUILD_DEPTH, snapshot_of, snapshot_repo
from mlxglm.hub.manifest import DIGEST, FILE_NAME, File, read_manifest
from mlxglm.system.files import size_of, writing_in
from mlxglm.system.transfer import ShowProgress, Transfer, quiet

log = logging.getLogger(__name__)


class Verified(NamedTuple):
    checkpoint: Checkpoint
    hashed: int  # files


def verify(location: Path, *, hashes: bool = False, progress: ShowProgress = quiet) -> Verified:
    """Raises one CheckpointError that names every file at fault. Uses no network."""
    folder, expected = folder_of(location), _expected_files(location)
    if holds_gguf(location):
        shards, faults = _check_files(part_paths(location), expected)
    else:
        shards, faults = _check_folder(folder, expected)
    hashed = {}
    if hashes:
        intact = {folder / name: file for name, file in expected.items() if folder / name not in faults}
        hashed = _check_hashes(intact, shards, progress)
        faults |= {path: f"{path} does not match its hash." for path, matches in hashed.items() if not matches}
    if faults:
        _stop_vouching(location, faults)
        raise CheckpointError("\n".join([*sorted(faults.values()), _cure(location, expected, faults)]))
    try:
        if holds_gguf(location):
            checkpoint = assemble_gguf(list(shards.values()))
            gguf_chat_data(checkpoint.shards[0])
        else:
            checkpoint = assemble_folder(folder, read_json_object(folder / "config.json"), list(shards.values()))
    except CheckpointError as error:
        raise CheckpointError(str(error).replace(FETCH_AGAIN, _cure(location, expected, {}))) from None
    if hashes and (unknown := sorted(path for path in shards.keys() - hashed.keys() if not _is_unused(shards[path]))):
        raise CheckpointError(
            f"Every tensor is present, but {len(unknown)} of {len(shards)} shards have no recorded hash, among them "
            f"{unknown[0]}. `mlxglm download {_hub_id(location)} --to {shlex.quote(str(folder))}` checks them "
            "against the Hub."
        )
    return Verified(checkpoint, len(hashed))


def _is_unused(shard: Shard) -> bool:
    return not shard.tensors and not is_gguf(shard.path)


def _check_folder(folder: Path, expected: Mapping[str, File]) -> tuple[dict[Path, Shard], dict[Path, str]]:
    paths = shard_paths(folder)
    index = read_index(folder)
    listed = set(index.values())
    needed = {folder / name for name in (*expected, "config.json", "tokenizer.json")}
    found, faults = _check_files(sorted(needed | {path for path in paths if not is_stray(path, listed)}), expected)
    if faults:
        return found, faults
    config = read_config(folder)
    shards = without_strays(config, paths, index, lambda path: found.get(path) or read_header(path))
    overlay, faults = _check_files(overlay_paths(config, shards), {})
    return {shard.path: shard for shard in shards} | overlay, faults


def _expected_files(location: Path) -> dict[str, File]:
    """From our manifest, or else from what the Hub client records: a blob's name, or a note beside a plain folder."""
    if manifest := read_manifest(location):
        return manifest.files
    files, folder = {}, folder_of(location).absolute()
    for path in part_paths(location) if holds_gguf(location) else (p for p in folder.glob("*") if not is_gguf(p)):
        tops = [folder, *folder.parents[: BUILD_DEPTH if is_gguf(path) else 0]]
        notes = [
            top / ".cache/huggingface/download" / folder.relative_to(top) / f"{path.name}.metadata" for top in tops
        ]
        lines = next((note.read_text(errors="replace").splitlines() for note in notes if note.is_file()), [])
        digest = path.readlink().name if path.is_symlink() and snapshot_of(folder) else "".join(lines[1:2])
        if FILE_NAME.fullmatch(path.name) and DIGEST.fullmatch(digest):
            files[path.name] = File(path.name, size_of(path), digest)
    return files


@collector_paused()
def _check_files(paths: Sequence[Path], expected: Mapping[str, File]) -> tuple[dict[Path, Shard], dict[Path, str]]:
    shards, faults = {}, {}
    for path in paths:
        file = expected.get(path.name)
        try:
            if not path.is_file():
                raise CheckpointError(f"{path} is missing.")
            if path.suffix == ".json":
                read_json_object(path)  # Its size proves nothing, since its owner may have edited it.
            elif file and size_of(path) != file.nbytes:
                raise CheckpointError(f"{path} has {size_of(path):,} of {file.nbytes:,} bytes.")
            elif path.suffix == ".safetensors" or is_gguf(path):
                shards[path] = read_header(path)
        except CheckpointError as error:
            faults[path] = str(error).removesuffix(FETCH_AGAIN).rstrip()
    return shards, faults


def _check_hashes(files: Mapping[Path, File], shards: Mapping[Path, Shard], progress: ShowProgress) -> dict[Path, bool]:
    paths = sorted(
        {*files, *(path for path, shard in shards.items() if DIGEST_KEY in shard.metadata and shard.tensors)}
    )
    transfer = Transfer("Hashing", sum(map(size_of, paths)), progress)

    def matches(path: Path) -> bool:
        try:
            return files[path].matches(path, transfer) if path in files else digest_matches(shards[path], transfer)
        except OSError as error:
            log.warning("Cannot read %s: %s.", path, error.strerror)
            return False

    return dict(zip(paths, transfer.map(matches, paths, HASHING_THREADS), strict=True))


def _stop_vouching(location: Path, faults: Mapping[Path, str]) -> None:
    """Damage need not change a file's size or time, so `download` learns of it from the manifest."""
    if read_manifest(location) is None:
        return
    folder = folder_of(location)
    try:
        with writing_in(folder):
            if manifest := read_manifest(location):
                manifest.checked = {name: at for name, at in manifest.checked.items() if folder / name not in faults}
                manifest.write(location)
    except DownloadError:
        log.warning("Cannot record the damage in %s. Delete the files named below before you download again.", folder)


def _hub_id(location: Path) -> str:
    """What to download, as far as the files say."""
    if manifest := read_manifest(location):
        return manifest.repo
    snapshot = snapshot_of(folder_of(location))
    repo_id = (snapshot and snapshot_repo(snapshot)) or "REPO"
    return f"{repo_id}:{location.name}" if holds_gguf(location) else repo_id


def _cure(location: Path, expected: Mapping[str, File], faults: Mapping[Path, str]) -> str:
    where = shlex.quote(str(folder_of(location)))
    is_overlay = [path.name == OVERLAY_NAME and path.name not in expected for path in faults]
    if _was_converted(location):
        return "Delete any file named above, and run the same `mlxglm convert` again."
    if is_overlay and all(is_overlay):
        return f"Run `mlxglm download --indexer {where}` to fetch the indexer again."
    return f"Run `mlxglm download {_hub_id(location)} --to {where}`, which fetches only what is missing or damaged."


def _was_converted(folder: Path) -> bool:
    for path in shard_paths(folder):
        try:
            return path.name != OVERLAY_NAME and DIGEST_KEY in read_shard(path).metadata and not read_manifest(folder)
        except CheckpointError:
            continue
    return False
