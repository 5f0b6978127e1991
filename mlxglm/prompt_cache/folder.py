"""The prompt cache's folder as a whole: what it holds, and keeping it within its size.

Several processes may share it without locks. Files appear by rename and never change, so any may vanish at any time
and nothing worse can happen.
"""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

from mlxglm.prompt_cache.entry import FORMAT
from mlxglm.prompt_cache.keys import PAUSED

ENTRY_SUFFIX = ".safetensors"
PIN_SUFFIX = ".pin"  # an empty file beside an entry
DESCRIPTION = "scope.json"
ABANDONED_SECONDS = 3600  # after which a half-written file can have no writer


class StoredFile(NamedTuple):
    last_used: float
    nbytes: int
    path: Path
    pinned: bool


@dataclass(frozen=True)
class ScopeSummary:
    description: dict[str, object]
    prompts: int
    paused: int
    nbytes: int
    pinned_bytes: int
    last_used: float


def cache_root(cache_dir: Path | None) -> Path:
    return (cache_dir or platformdirs.user_cache_path("mlxglm")) / f"prompts-v{FORMAT}"


def trim(root: Path, limit_bytes: int) -> int:
    """Delete the entries used longest ago, pinned ones aside, and return the bytes that remain."""
    files = sorted(file for scope in root.glob("*") for file in _stored_files(scope))
    total = sum(file.nbytes for file in files)
    for file in files:
        if total > limit_bytes and not file.pinned:
            delete(file.path)
            total -= file.nbytes
    return total


def delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()


def summarize(root: Path) -> list[ScopeSummary]:
    summaries = []
    for scope in sorted(root.glob("*")):
        if not (files := list(_stored_files(scope))):
            continue
        description = {}
        with suppress(OSError, ValueError, TypeError):
            description = dict(json.loads((scope / DESCRIPTION).read_bytes()))
        parents = {file.path.parent.name for file in files}
        paused = sum(file.path.parent.name == PAUSED for file in files)
        summaries.append(
            ScopeSummary(
                description,
                prompts=sum(file.path.stem not in parents for file in files) - paused,
                paused=paused,
                nbytes=sum(file.nbytes for file in files),
                pinned_bytes=sum(file.nbytes for file in files if file.pinned),
                last_used=max(file.last_used for file in files),
            )
        )
    return summaries


def clear(root: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(root)


def _stored_files(scope: Path) -> Iterator[StoredFile]:
    """Also sweeps up what killed writers left."""
    paths: set[Path] = set()
    with suppress(OSError):
        paths.update(scope.glob("*/*"))
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            if path.suffix == ENTRY_SUFFIX:
                yield StoredFile(status.st_mtime, status.st_size, path, path.with_suffix(PIN_SUFFIX) in paths)
            elif path.suffix != PIN_SUFFIX and status.st_mtime < time.time() - ABANDONED_SECONDS:
                path.unlink()
