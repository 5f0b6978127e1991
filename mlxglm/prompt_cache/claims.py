"""Which entries hold whose text, so that deleting a response or a conversation can take its text out of the cache.

An owner is the id of something that a user can delete. Each request that has owners gets a file in `claims`: a line
with its owners, and then the key of each entry that holds its tokens, written before the entry is. Taking the file
away revokes the claim in every process.
"""

import os
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from mlxglm.errors import MlxglmError, reporting
from mlxglm.prompt_cache import folder

ALL_RESPONSES, ALL_CHATS = "responses", "chats"  # owners of every stored response, and of every conversation
KEPT_SECONDS = 30 * 24 * 3600  # after which a claim goes, if later ones cover all that is left of it

_CLAIMS = "claims"
_LIVE, _REVOKED = ".claim", ".revoked"  # The second stays until its entries are gone, in case of a crash.


class Claim:
    """One request's hold on the cache. Once it is revoked, nothing more of the request is kept."""

    def __init__(self, owners: Iterable[str] = ()) -> None:
        self.owners = frozenset(owners)
        self._is_revoked = False
        self._path: Path | None = None
        self._keys: set[str] = set()

    @property
    def is_revoked(self) -> bool:
        return self._is_revoked or (self._path is not None and not os.access(self._path, os.F_OK))

    def revoke(self) -> None:
        self._is_revoked = True

    def add(self, root: Path, keys: Iterable[str]) -> None:
        if not self.owners or self.is_revoked or not (new := set(keys) - self._keys):
            return
        text, flags = "".join(f"{key}\n" for key in new), os.O_WRONLY | os.O_APPEND
        try:
            if self._path is None:
                (root / _CLAIMS).mkdir(0o700, exist_ok=True)
                text, flags = f"{' '.join(self.owners)}\n{text}", flags | os.O_CREAT
            path = self._path or root / _CLAIMS / f"{secrets.token_hex(16)}{_LIVE}"
            with os.fdopen(os.open(path, flags, 0o600), "w") as file:
                file.write(text)
        except FileNotFoundError:
            self.revoke()  # by another process, just now
            return
        self._path, self._keys = path, self._keys | new


def forget(root: Path, owners: Collection[str]) -> None:
    """Deletes the owners' entries in every scope, except those that are pinned or that another prompt uses."""
    claims, wanted = root / _CLAIMS, set(owners)
    with reporting(MlxglmError, f"Could not delete the cached prompts in {root}", "Check that you may write there."):
        for path in list(claims.glob(f"*{_LIVE}")):
            with suppress(FileNotFoundError), path.open(errors="replace") as file:
                if wanted.intersection(file.readline().split()):
                    path.rename(path.with_suffix(_REVOKED))
        if not (revoked := list(claims.glob(f"*{_REVOKED}"))):
            return
        keys = set().union(*map(_keys_in, revoked))
        for path in claims.glob(f"*{_LIVE}"):
            keys -= _keys_in(path)
        for scope in root.glob("*"):
            delete_unshared(list(folder.stored_files(scope)), keys)
        for path in revoked:
            path.unlink(missing_ok=True)


def prune(root: Path) -> None:
    """Deletes the old claims that hold no entry of their own."""
    with suppress(OSError):
        dated = sorted(((path.stat().st_mtime, path) for path in (root / _CLAIMS).glob(f"*{_LIVE}")), reverse=True)
        if not dated or dated[-1][0] >= (oldest := time.time() - KEPT_SECONDS):
            return
        unclaimed = {file.path.stem for scope in root.glob("*") for file in folder.stored_files(scope)}
        for written, path in dated:
            if written < oldest and unclaimed.isdisjoint(_keys_in(path)):
                path.unlink()
            unclaimed -= _keys_in(path)


def _keys_in(path: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(path.read_text(errors="replace").splitlines()[1:])
    return set()


def delete_unshared(files: list[folder.StoredFile], keys: set[str]) -> None:
    """Deletes the entries with these keys, except those that are pinned or that a remaining block continues."""
    parents = defaultdict(list)
    for file in files:
        parents[file.path.stem].append(file.path.parent.name)
    kept = [file.path.stem for file in files if file.pinned or file.path.stem not in keys]
    for key in kept:
        kept += parents.pop(key, [])
    for file in files:
        if file.path.stem in parents:
            file.path.unlink(missing_ok=True)
            with suppress(OSError):
                file.path.parent.rmdir()
