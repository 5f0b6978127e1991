"""Is a checkpoint whole? If not, which files are at fault, and what repairs them?"""

import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlxglm.checkpoint.config import parse_config, read_json_object
from mlxglm.checkpoint.disk import size_of, writing_in
from mlxglm.checkpoint.index import Checkpoint, overlay_paths
from mlxglm.checkpoint.job import Job, Progress, quiet
from mlxglm.checkpoint.locate import OVERLAY_NAME, snapshot_repo
from mlxglm.checkpoint.manifest import DIGEST, FILE_NAME, File, read_manifest
from mlxglm.checkpoint.shards import FETCH_AGAIN, Shard, collector_paused, read_shard, shard_paths
from mlxglm.checkpoint.writer import DIGEST_KEY, digest_matches
from mlxglm.errors import CheckpointError, DownloadError

log = logging.getLogger(__name__)

HASHING_THREADS = 4


class Verified(NamedTuple):
    checkpoint: Checkpoint
    hashed: int  # files


def verify(folder: Path, *, hashes: bool = False, progress: Progress = quiet) -> Verified:
    """Raises one CheckpointError that names every file at fault. Uses no network."""
    expected = _expected_files(folder)
    paths = {*shard_paths(folder), *(folder / name for name in (*expected, "config.json", "tokenizer.json"))}
    shards, faults = _check_files(sorted(paths), expected)
    if not faults:
        raw_config = read_json_object(folder / "config.json")
        config = parse_config(raw_config, str(folder / "config.json"))
        overlay, faults = _check_files(overlay_paths(config, list(shards.values())), {})
        shards |= overlay
    hashed = {}
    if hashes:
        intact = {folder / name: file for name, file in expected.items() if folder / name not in faults}
        hashed = _check_hashes(intact, shards, progress)
        faults |= {path: f"{path} does not match its hash." for path, matches in hashed.items() if not matches}
    if faults:
        _stop_vouching(folder, faults)
        raise CheckpointError("\n".join([*sorted(faults.values()), _cure(folder, expected, faults)]))
    try:
        checkpoint = Checkpoint(folder, raw_config, list(shards.values()))
    except CheckpointError as error:
        raise CheckpointError(str(error).replace(FETCH_AGAIN, _cure(folder, expected, {}))) from None
    if hashes and (unknown := sorted(shards.keys() - hashed.keys())):
        raise CheckpointError(
            f"Every tensor is present, but {len(unknown)} of {len(shards)} shards have no recorded hash, among them "
            f"{unknown[0]}. `mlxglm download REPO --to {shlex.quote(str(folder))}` checks them against the Hub."
        )
    return Verified(checkpoint, len(hashed))


def _expected_files(folder: Path) -> dict[str, File]:
    """From our manifest, or else from what the Hub client records: a blob's name, or a note beside a plain folder."""
    if manifest := read_manifest(folder):
        return manifest.files
    files = {}
    for path in folder.glob("*"):
        note = folder / ".cache" / "huggingface" / "download" / f"{path.name}.metadata"
        lines = note.read_text(errors="replace").splitlines() if note.is_file() else []
        digest = path.readlink().name if path.is_symlink() and snapshot_repo(folder) else "".join(lines[1:2])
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
            elif path.suffix == ".safetensors":
                shards[path] = read_shard(path)
        except CheckpointError as error:
            faults[path] = str(error).removesuffix(FETCH_AGAIN).rstrip()
    return shards, faults


def _check_hashes(files: Mapping[Path, File], shards: Mapping[Path, Shard], progress: Progress) -> dict[Path, bool]:
    paths = sorted({*files, *(path for path, shard in shards.items() if DIGEST_KEY in shard.metadata)})
    job = Job("Hashing", sum(map(size_of, paths)), progress)

    def matches(path: Path) -> bool:
        try:
            return files[path].matches(path, job) if path in files else digest_matches(shards[path], job)
        except OSError as error:
            log.warning("Cannot read %s: %s.", path, error.strerror)
            return False

    return dict(zip(paths, job.map(matches, paths, HASHING_THREADS), strict=True))


def _stop_vouching(folder: Path, faults: Mapping[Path, str]) -> None:
    """Damage need not change a file's size or time, so `download` learns of it from the manifest."""
    if read_manifest(folder) is None:
        return
    try:
        with writing_in(folder):
            if manifest := read_manifest(folder):
                manifest.checked = {name: at for name, at in manifest.checked.items() if folder / name not in faults}
                manifest.write(folder)
    except DownloadError:
        log.warning("Cannot record the damage in %s. Delete the files named below before you download again.", folder)


def _cure(folder: Path, expected: Mapping[str, File], faults: Mapping[Path, str]) -> str:
    where, manifest = shlex.quote(str(folder)), read_manifest(folder)
    is_overlay = [path.name == OVERLAY_NAME and path.name not in expected for path in faults]
    if _was_converted(folder):
        return "Delete any file named above, and run the same `mlxglm convert` again."
    if is_overlay and all(is_overlay):
        return f"Run `mlxglm download --indexer {where}` to fetch the indexer again."
    repo = manifest.repo if manifest else snapshot_repo(folder) or "REPO"
    return f"Run `mlxglm download {repo} --to {where}`, which fetches only what is missing or damaged."


def _was_converted(folder: Path) -> bool:
    for path in shard_paths(folder):
        try:
            return path.name != OVERLAY_NAME and DIGEST_KEY in read_shard(path).metadata and not read_manifest(folder)
        except CheckpointError:
            continue
    return False
