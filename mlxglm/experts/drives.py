"""The drives that hold a checkpoint: the primary, and mirrors with some or all of its shards."""

import errno
import os
import resource
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlxglm.errors import CheckpointError
from mlxglm.formats.checkpoint import Checkpoint, shard_fingerprint
from mlxglm.formats.gguf.builds import is_gguf
from mlxglm.formats.opening import read_header
from mlxglm.system.uncached import open_uncached

WANTED_OPEN_FILES = 10240  # the most that macOS grants; its default of 256 is too few for the shards and the sockets


class Drive:
    """Opened for reading only. Any thread may read."""

    def __init__(self, folder: Path, paths: dict[str, str]) -> None:
        self.folder = folder
        self.paths = paths  # a shard's path in the checkpoint -> its path here
        self.mode = "unopened"
        self._descriptors: dict[str, int] = {}
        self._opening = threading.Lock()

    def read(self, path: str, offset: int, into: memoryview, needed: int) -> None:
        """Fill `into`, of which only the first `needed` bytes must exist in the file."""
        descriptor = self._descriptors.get(path) or self._open(path)
        done = 0
        while done < needed:
            try:
                count = os.preadv(descriptor, [into[done:]], offset + done)
            except OSError:
                self._reopen_all()
                raise
            if count == 0:
                raise OSError(errno.EIO, "the file is shorter than when it was opened")
            done += count

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _reopen_all(self) -> None:
        """A drive that was unplugged and is back has only dead descriptors, whose numbers are in use."""
        with self._opening:
            for path, descriptor in self._descriptors.items():
                with suppress(OSError):
                    fresh, _ = open_uncached(self.paths[path])
                    os.dup2(fresh, descriptor, inheritable=False)
                    os.close(fresh)

    def _open(self, path: str) -> int:
        with self._opening:
            if path not in self._descriptors:
                self._descriptors[path], self.mode = open_uncached(self.paths[path])
            return self._descriptors[path]


def open_drives(checkpoint: Checkpoint, mirrors: Sequence[Path]) -> list[Drive]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < WANTED_OPEN_FILES:
        with suppress(ValueError, OSError):
            wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(WANTED_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    primary = Drive(checkpoint.folder, {str(shard.path): str(shard.path) for shard in checkpoint.shards})
    return [primary, *(_open_mirror(checkpoint, folder) for folder in mirrors)]


def _open_mirror(checkpoint: Checkpoint, folder: Path) -> Drive:
    """A GGUF's parts may also lie in their build's folder inside the mirror, as `download --to` leaves them."""
    paths = {}
    for shard in checkpoint.shards:
        places = [folder, folder / checkpoint.folder.absolute().name] if is_gguf(shard.path) else [folder]
        copy = next((place / shard.path.name for place in places if (place / shard.path.name).exists()), None)
        if copy is None:
            continue
        if shard_fingerprint(read_header(copy)) != shard_fingerprint(shard):
            raise CheckpointError(f"{copy} differs from {shard.path}. Copy it again, or take it out of the mirror.")
        paths[str(shard.path)] = str(copy)
    if not paths:
        raise CheckpointError(
            f"The mirror {folder} holds none of the checkpoint's shards. Copy some there, or drop --mirror."
        )
    return Drive(folder, paths)
