"""Scopes: a folder of entries for each checkpoint and set of settings. docs/prompt-cache.md has the format."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlxglm.loading.build import Loaded
from mlxglm.loading.sources import FileId, Sources
from mlxglm.prompt_cache.folder import DESCRIPTION
from mlxglm.settings import Settings
from mlxglm.system.stamps import Stamp

DESCRIPTION_VERSION = 2


class Scope(NamedTuple):
    name: str  # of its folder
    description: str  # the text of its scope.json


class ScopeFinder:
    """A scope belongs to the model whose files are the same, by hash or by stamp, as those that it lists."""

    def __init__(self, root: Path, loaded: Loaded, settings: Settings) -> None:
        self._root, self._sources = root, loaded.sources
        backend = loaded.model.ops.name
        self._settings: dict[str, object] = {
            "backend": backend,
            "kv_dtype": settings.kv_dtype,
            "attention": "sparse" if loaded.plan.sparse_attention else "dense",
        }
        if backend != "cpu" and os.environ.get("MLX_ENABLE_TF32", "0") != "0":
            self._settings["tf32"] = True
        self._peers = loaded.peer_identities
        self._version_1_identity = loaded.sources.checkpoint.identity()

    def find(self, *, mtp: bool) -> Scope:
        """The scope that exists for this model, or else a new one."""
        sources, settings = self._sources, self._settings | {"mtp": mtp}
        key = settings | {"checkpoint": sources.fingerprint, "peers": self._peers}
        files = list(sources.files.values())
        description = json.dumps(
            {"version": DESCRIPTION_VERSION, "model": str(sources.location), **key, "files": files}
        )
        first_name = _name(settings | {"checkpoint": self._version_1_identity})
        if not files:  # The fingerprint covers every byte.
            return Scope(first_name, description)
        saved = {path.parent.name: _read(path) for path in sorted(self._root.glob(f"*/{DESCRIPTION}"))}
        for name, other in saved.items():
            if all(other.get(field) == value for field, value in key.items()) and _lists(other, files):
                return Scope(name, description)
        path = self._root / first_name / DESCRIPTION
        if first_name in saved and "version" not in saved[first_name] and not _repaired_since(sources, path):
            return Scope(first_name, description)
        return Scope(_name(key | {"files": [file.stamp for file in files]}), description)


def _name(fields: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _lists(description: dict[str, Any], files: list[FileId]) -> bool:
    with suppress(ValueError, TypeError, KeyError):
        listed = [FileId(Stamp(*stamp), dict(hashes)) for stamp, hashes in description["files"]]
        return all(file.is_same(earlier) for file, earlier in zip(files, listed, strict=True))
    return False


def _repaired_since(sources: Sources, description: Path) -> bool:
    """Whether a large shard has changed, in the same folder, since a scope of version 1 began. That lists no files."""
    with suppress(OSError):
        is_same_folder = Path(str(_read(description).get("model"))).resolve() == sources.checkpoint.folder
        began = description.stat().st_mtime_ns
        return is_same_folder and any(file.stamp.ctime_ns > began for file in sources.files.values())
    return False
