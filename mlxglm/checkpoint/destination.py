"""Where a download's files go: a plain folder, or a snapshot of the Hub cache that other tools can use too."""

from pathlib import Path

from mlxglm.checkpoint.locate import snapshot_repo
from mlxglm.checkpoint.manifest import File


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.blobs = folder.parents[1] / "blobs" if snapshot_repo(folder) else None

    def path(self, file: File) -> Path:
        return self.folder / file.name

    def partial(self, file: File) -> Path:
        """Named by the hash, so that only the same content is ever resumed."""
        if self.blobs:
            return self.blobs / f"{file.digest}.incomplete"
        return self.folder / f".{file.digest}.incomplete"

    def link_cached(self, file: File) -> None:
        """Use a blob that came with another revision. It has yet to be checked."""
        if self.blobs:
            self.blobs.mkdir(exist_ok=True)
            if not self.path(file).exists() and (self.blobs / file.digest).is_file():
                self._link(file)

    def publish(self, file: File) -> None:
        """Give a whole, checked partial file its name."""
        if self.blobs is None:
            self.partial(file).replace(self.path(file))
            return
        self.partial(file).replace(self.blobs / file.digest)
        self._link(file)

    def _link(self, file: File) -> None:
        blob, link = Path("..", "..", "blobs", file.digest), self.folder / f".{file.name}.tmp"
        link.unlink(missing_ok=True)
        try:
            link.symlink_to(blob)
        except OSError:  # On a volume without links, the Hub cache keeps the file itself in the snapshot.
            link = self.folder / blob
        link.replace(self.path(file))
