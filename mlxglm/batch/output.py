"""The output: one result on each line. It is the record of what is done, and only error lines are ever taken out."""

import json
import os
import stat
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from mlxglm.batch.errors import BatchError
from mlxglm.batch.forms import CustomId
from mlxglm.batch.ids import ID_PREFIX, ResultId
from mlxglm.errors import reporting
from mlxglm.system.files import flush_folder, flush_to_disk, lock, replacing

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()
_HEAD_BYTES = 1 << 20  # A line is read further only if it has one of our ids by then.


class Result(NamedTuple):
    """What a line of the output answers."""

    number: int
    id: ResultId
    custom_id: CustomId
    failed: bool


class OutputFile:
    """Creates the file if need be, and holds its lock until `close`. Read `results` before the first `append`."""

    def __init__(self, path: Path, source: Path) -> None:
        self.path = path
        with reporting(BatchError, f"Cannot write {path}"):
            self.is_new = not path.exists()
            if not self.is_new and not path.is_file():
                raise BatchError(f"{path} is not a regular file. Name a file for the results, such as out.jsonl.")
            if not self.is_new and path.samefile(source):
                raise BatchError(f"{path} is the input itself. Name another file for the results.")
            self._file = path.open("a+b", buffering=0)
        if not lock(self._file.fileno()):  # On a volume without locks, `check` still catches a second writer.
            self._file.close()
            raise BatchError(f"Another `mlxglm batch` is writing {path}. Wait for it, or stop it.")
        self._size = os.fstat(self._file.fileno()).st_size
        self._whole_size = self._size  # without a torn last line

    def close(self) -> None:
        self._file.close()

    def results(self, *, has_journal: bool) -> Iterator[Result]:
        """Raises BatchError for a file that is not an output of ours. A torn last line is left out."""
        is_ours = has_journal
        with reporting(BatchError, f"Cannot read {self.path}"), open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number in count(1):
                start, raw = file.tell(), file.readline(_HEAD_BYTES)
                if not raw:
                    return
                if ID_PREFIX.encode() in raw and not raw.endswith(b"\n"):
                    raw += file.readline()
                if raw.isspace():
                    continue
                if result := _parse(number, raw):
                    is_ours = True
                    yield result
                elif file.tell() == self._size and _is_torn(raw, is_ours):
                    self._whole_size = start
                else:
                    raise self._not_ours(number, is_ours)

    def repair(self) -> None:
        """Cuts off a torn last line, and ends a whole one that lacks its line feed."""
        self.check()
        with reporting(BatchError, f"Cannot write {self.path}"):
            if self._whole_size < self._size:
                self._size = self._file.truncate(self._whole_size)
            if self._size and os.pread(self._file.fileno(), 1, self._size - 1) != b"\n":
                self._write(b"\n")

    def remove(self, numbers: Container[int]) -> None:
        """Replaces a repaired file by a copy without those lines. The copy is locked before it takes the name."""
        with reporting(BatchError, f"Cannot write {self.path}"), open(self._file.fileno(), "rb", closefd=False) as old:
            old.seek(0)
            with replacing(self.path.resolve()) as new:
                os.fchmod(new.fileno(), stat.S_IMODE(os.fstat(old.fileno()).st_mode))
                new.writelines(raw for number, raw in enumerate(old, 1) if number not in numbers)
                self.check()
                replaced, self._file = self._file, Path(new.name).open("a+b", buffering=0)  # noqa: SIM115
                lock(self._file.fileno())
        replaced.close()
        self._size = self._whole_size = os.fstat(self._file.fileno()).st_size

    def append(self, result_id: ResultId, custom_id: CustomId, status: int, body: dict[str, Any]) -> None:
        """Returns when the line is on the disk."""
        response = {"status_code": status, "request_id": f"req_{result_id.request}", "body": body}
        line = {"id": str(result_id), "custom_id": custom_id, "response": response, "error": None}
        self.check()
        with reporting(BatchError, f"Cannot write {self.path}"):
            self._write(json.dumps(line).encode() + b"\n")

    def check(self) -> None:
        """Raises BatchError if another program has changed the file, since results would then be lost or doubled."""
        with suppress(FileNotFoundError):
            status = self.path.stat()
            if os.path.samestat(status, os.fstat(self._file.fileno())) and status.st_size == self._size:
                return
        raise BatchError(f"{self.path} was changed, moved or deleted during the run. Run the command again to go on.")

    def _write(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            flush_to_disk(self._file.fileno())
            if not self._size:  # The file may be new.
                flush_folder(self.path.parent)
        except OSError:
            with suppress(OSError):  # The next run cuts it off if this one cannot.
                self._file.truncate(self._size)
            raise
        self._size = self._whole_size = self._size + len(data)

    def _not_ours(self, number: int, is_ours: bool) -> BatchError:
        if is_ours:
            return BatchError(
                f"{self.path}, line {number}: this is not a result of `mlxglm batch`. "
                "Delete that line, or name another file for the results."
            )
        return BatchError(
            f"{self.path} exists, and is not the output of `mlxglm batch`. Name another file for the results."
        )


def _parse(number: int, raw: bytes) -> Result | None:
    with suppress(ValueError, RecursionError):
        match json.loads(raw):
            case {
                "id": str(text),
                "custom_id": str() | int() | float() as name,
                "response": {"status_code": int(code)},
            }:
                return Result(number, ResultId.parse(text), name, code != 200)
    return None


def _is_torn(raw: bytes, is_ours: bool) -> bool:
    """Whether a write that was cut short could have left this last line. A power cut can also leave zeros."""
    if raw.endswith(b"\n") or not raw.startswith((b"{", b"\0") if is_ours else _LINE_START):
        return False
    try:
        json.loads(raw.decode())
    except (ValueError, RecursionError):
        return True
    return False
