"""The files that a loaded model reads, and what identifies their bytes.

A file counts by its hashes while it is unchanged since they were computed, and otherwise by its stamp.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlxglm.errors import CheckpointError, FileChangedError
from mlxglm.experts.drives import Drive, raise_open_file_limit
from mlxglm.experts.reader import Reader
from mlxglm.formats.checkpoint import HASHED_WHOLE_BYTES, Checkpoint, shard_fingerprint
from mlxglm.formats.gguf.builds import is_gguf
from mlxglm.formats.opening import location_of, open_checkpoint, read_header
from mlxglm.formats.shards import Shard
from mlxglm.hub.hashes import HASHING_THREADS, WHOLE, Digest, hash_file, known_hashes, was_damaged
from mlxglm.hub.integrity import check_hashes, expected_digests, find_wrong_files, refuse
from mlxglm.sizes import format_size
from mlxglm.system.stamps import Stamp, stamp_of
from mlxglm.system.transfer import Transfer

log = logging.getLogger(__name__)


class FileId(NamedTuple):
    stamp: Stamp
    hashes: dict[str, str]

    def is_same(self, earlier: "FileId") -> bool:
        """Whether this file surely has the bytes that `earlier` had all along."""
        is_equal = self.stamp == earlier.stamp or not self.hashes.items().isdisjoint(earlier.hashes.items())
        return is_equal and not was_damaged(earlier.stamp)


class Sources:
    """A checkpoint with its mirrors. Links to their folders are followed once, here."""

    def __init__(self, path: Path, mirrors: Sequence[Path], *, drop_wrong_mirrors: bool = False) -> None:
        """Raises CheckpointError for a file that is known to be wrong, and for a mirror that differs."""
        location = location_of(path)
        self.location = location.resolve() if location.is_dir() else location.parent.resolve() / location.name
        self.checkpoint = checkpoint = open_checkpoint(self.location)
        self._mirrors = mirrors
        self._change: str | None = None
        raise_open_file_limit()
        try:
            primary = Drive(checkpoint.folder, {str(shard.path): str(shard.path) for shard in checkpoint.shards})
            self.fingerprint = checkpoint.identity(on_any_disk=True)  # It covers every byte of the small shards.
            refuse(self.location, find_wrong_files(self.location, checkpoint.shards, _announce_hashing))
            self.drives = [primary]
            for folder in mirrors:
                try:
                    self.drives.append(_open_mirror(checkpoint, folder.resolve()))
                except CheckpointError as error:
                    refuse(self.location, find_wrong_files(self.location, checkpoint.shards))  # It may be our own file.
                    if not drop_wrong_mirrors:
                        raise
                    log.warning("Going on without the mirror %s. %s", folder, error)
        except OSError as error:
            raise CheckpointError(f"Cannot read {error.filename or location}: {error.strerror}.") from None
        large = {path: stamp for path, stamp in primary.stamps.items() if stamp.nbytes > HASHED_WHOLE_BYTES}
        self.files = {path: FileId(stamp, known_hashes(stamp)) for path, stamp in large.items()}
        self._attributes = {path: _attributes_of(path) for path in large}

    @property
    def identity(self) -> str:
        """A hash that is equal on two Macs only if their files are known to be."""
        ids = [sorted(file.hashes.items())[:1] or file.stamp for file in self.files.values()]
        return hashlib.sha256(json.dumps([self.fingerprint, ids]).encode()).hexdigest()

    def check(self, reader: Reader) -> None:
        """Looks at every file. Raises FileChangedError from the first change of one on."""
        self._note([reader.call(d, str(d.folder), d.find_change) for d in self.drives if not d.dropped or d.was_read])

    def check_reads(self) -> None:
        """Like `check`, for just the files that were read since the last one. Call it before using a result."""
        self._note([drive.find_change(only_read=True) for drive in self.drives])

    def _note(self, found: list[FileChangedError | None]) -> None:
        if changes := [change for change in found if change]:
            self._change = changes[0].path
        if self._change:
            raise FileChangedError(self._change, any(change.was_read for change in changes))

    def check_records(self) -> None:
        """Raises FileChangedError if `verify` has found a file damaged since the load."""
        for path, file in self.files.items():
            if was_damaged(file.stamp) and known_hashes(file.stamp) != file.hashes:
                self._change = path
                raise FileChangedError(path)

    def reopen(self) -> "Sources":
        """The sources as they are now. Raises CheckpointError unless they are still the model that was loaded."""
        new = Sources(self.location, self._mirrors, drop_wrong_mirrors=True)
        expected = expected_digests(new.location, new.checkpoint.shards)
        before, after = self.drives[0].stamps, new.drives[0].stamps
        changed = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        if new.fingerprint != self.fingerprint:
            raise _differs(changed[0] if changed else self.location / "config.json")
        digests = {}
        for path in (path for path in changed if path in self.files):
            known = self.files[path].hashes
            if digest := expected.get(Path(path)) or next((Digest(*item) for item in known.items()), None):
                if known.get(digest.kind, digest.value) != digest.value:
                    raise _differs(path)  # Another revision has been downloaded.
                digests[Path(path)] = digest
            is_replaced = after[path].inode != before[path].inode
            is_relabelled = after[path][:3] == before[path][:3] and new._attributes[path] != self._attributes[path]
            if not (digest or is_replaced or is_relabelled):
                raise _differs(path)
        for wrong in check_hashes(digests, _announce_hashing):
            raise _differs(wrong)
        new.files = {path: FileId(file.stamp, known_hashes(file.stamp)) for path, file in new.files.items()}
        return new


def _attributes_of(path: str) -> tuple[int, ...]:
    """What `chmod`, `chown` and `ln` change. Each also changes the stamp, though not the bytes."""
    status = Path(path).stat()
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def _differs(path: Path | str) -> CheckpointError:
    return CheckpointError(
        f"{path} is no longer the file that was loaded. Move a good copy into its place with `mv`, or start mlxglm "
        "again to use it as it is."
    )


def _announce_hashing(label: str, done: int, total: int) -> None:
    if not done:
        log.info("%s up to %s of files that are new or have changed.", label, format_size(total, decimal=True))


def _open_mirror(checkpoint: Checkpoint, folder: Path) -> Drive:
    """A GGUF's parts may also lie in their build's folder inside the mirror, as `download --to` leaves them."""
    copies = {}
    for shard in checkpoint.shards:
        places = [folder, folder / checkpoint.folder.name] if is_gguf(shard.path) else [folder]
        if copy := next((place / shard.path.name for place in places if (place / shard.path.name).exists()), None):
            copies[copy] = shard
    if not copies:
        raise CheckpointError(
            f"The mirror {folder} holds none of the checkpoint's shards. Copy some there, or drop --mirror."
        )
    drive = Drive(folder, {str(shard.path): str(copy) for copy, shard in copies.items()})
    wrong = [copy for copy, shard in copies.items() if shard_fingerprint(read_header(copy)) != shard_fingerprint(shard)]
    for copy in wrong or _differing_copies(copies):
        raise CheckpointError(
            f"{copy} differs from {copies[copy].path}. Copy the good one over the other, or drop the mirror."
        )
    return drive


def _differing_copies(copies: dict[Path, Shard]) -> list[Path]:
    """Compares the large files by their hashes. Each is read only once, since a hash is remembered."""
    pairs = {copy: s.path for copy, s in copies.items() if s.nbytes > HASHED_WHOLE_BYTES and not copy.samefile(s.path)}
    paths = [*pairs, *pairs.values()]
    if unread := sum(stamp.nbytes for stamp in map(stamp_of, paths) if WHOLE not in known_hashes(stamp)):
        log.info("Comparing the mirror with the checkpoint, once. That reads %s.", format_size(unread, decimal=True))
    transfer = Transfer()
    values = transfer.map(lambda path: hash_file(path, WHOLE, transfer), paths, HASHING_THREADS)
    hashes = dict(zip(paths, values, strict=True))
    return [copy for copy, original in pairs.items() if hashes[copy] != hashes[original]]
