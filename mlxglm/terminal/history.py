"""What the user has typed in earlier chats, for the arrow keys."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Literal

from prompt_toolkit.history import History
from pydantic import BaseModel

from mlxglm.errors import StoreError, reporting
from mlxglm.replies.database import make_private
from mlxglm.replies.importers import TERMINAL_FOLDER
from mlxglm.system.files import write_small_file

log = logging.getLogger(__name__)

KEPT_ENTRIES = 1000
KEPT_CHARACTERS = 2_000_000
_NAME = "history.json"


class _HistoryFile(BaseModel):
    version: Literal[1]
    entries: list[str]  # the newest first


class SavedHistory(History):
    """Unlike prompt-toolkit's `FileHistory`, it is private and bounded, and a fault of the disk only gives a warning.

    Each new entry joins what the file holds by then, so chats share it, and what `cache clear` deleted stays deleted.
    """

    def __init__(self, data_folder: Path, cache_folder: Path) -> None:
        """A history that an earlier release left in the cache folder moves in, and is deleted once that is safe."""
        super().__init__()
        self._path, earlier = (parent / TERMINAL_FOLDER / _NAME for parent in (data_folder, cache_folder))
        self._has_warned = False
        with self._warning(earlier):
            if (entries := _read(earlier)) and earlier.resolve() != self._path.resolve():
                with self._warning(self._path):
                    own = _read(self._path)
                    self._write([*own, *(entry for entry in entries if entry not in own)])
                    with suppress(OSError):
                        earlier.unlink()
                        earlier.parent.rmdir()

    def load_history_strings(self) -> Iterable[str]:
        with self._warning(self._path):
            return _read(self._path)
        return []

    def store_string(self, string: str) -> None:
        if len(string) <= KEPT_CHARACTERS:
            with self._warning(self._path):
                self._write([string, *_read(self._path)])

    def _write(self, entries: list[str]) -> None:
        kept = sum(total <= KEPT_CHARACTERS for total in accumulate(map(len, entries[:KEPT_ENTRIES])))
        make_private(self._path.parent)
        write_small_file(self._path, _HistoryFile(version=1, entries=entries[:kept]).model_dump_json(indent=1) + "\n")

    @contextmanager
    def _warning(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged, or from a newer mlxglm"
            if not self._has_warned:
                log.warning("Cannot use %s, the history of what you type: %s. It is left as it is.", path, cause)
            self._has_warned = True


def _read(path: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return _HistoryFile.model_validate_json(path.read_text("utf-8-sig")).entries
    return []


def clear_history(*parents: Path) -> None:
    """Deletes it, with the half-written and damaged chats that an earlier release left beside it."""
    for folder in (parent / TERMINAL_FOLDER for parent in parents):
        with reporting(StoreError, f"Could not clear {folder}", "Check that you may write there."):
            for path in (path for pattern in (_NAME, "chat-*.json", ".*.tmp") for path in folder.glob(pattern)):
                path.unlink(missing_ok=True)
