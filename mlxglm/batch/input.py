"""Reading the input: one request on each line."""

import json
import stat
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from mlxglm.api.body import levels
from mlxglm.batch.errors import BatchError, InputChangedError
from mlxglm.batch.forms import CustomId, standard_form
from mlxglm.batch.ids import digest_of
from mlxglm.errors import reporting
from mlxglm.system.stamps import Stamp, stamp_of

MAX_LINE_BYTES = 32 << 20
MAX_DEPTH = 800  # Python's JSON code recurses, so near 1,000 the outcome would depend on the caller's stack.
SETTLE_SECONDS = 1.0  # without a change, before an edited input counts as saved

_TOO_DEEP = "it is nested too deeply to be read. Flatten it."
_FORM = 'Write one object on each line: {"custom_id": "1", "method": "POST", "url": "/v1/...", "body": {...}}'


@dataclass(frozen=True)
class Line:
    """One request. Only its `custom_id` has been checked."""

    custom_id: CustomId
    method: Any
    url: Any
    body: Any

    @cached_property
    def digest(self) -> str:
        """Ignores spacing and escapes. The order of nested keys counts, since a schema's order shapes the answer."""
        body = dict(sorted(self.body.items())) if isinstance(self.body, dict) else self.body
        return digest_of([str(self.custom_id), self.method, self.url, body])


class Entry(NamedTuple):
    """Where a line is, what it held, and what the index knows about it."""

    number: int
    offset: int
    digest: str
    answered_at: int | None = None  # the number of its line in the output
    token_limit: int | None = None  # of all its choices together; None unless the request was found valid


class InputFile:
    """Keeps no line in memory, and opens the file for each read, so that it sees a replaced file too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._scanned: Stamp | None = None

    def scan(self) -> Iterator[tuple[Entry, Line]]:
        """Every line that is not blank. Raises BatchError at the first that is not a request with a `custom_id`."""
        with reporting(BatchError, f"Cannot read {self.path}"):
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise BatchError(
                    f"{self.path} is not a regular file, and the input is read more than once. "
                    "Save the requests in a file, and name that."
                )
            with self.path.open("rb") as file:
                self._scanned = stamp_of(file.fileno())
                for number in count(1):
                    offset, raw = file.tell(), file.readline(MAX_LINE_BYTES + 1)
                    if not raw:
                        return
                    try:
                        line = _parse(raw, number)
                    except ValueError as error:
                        raise BatchError(f"{self.path}, line {number}: {error}") from None
                    if line:
                        yield Entry(number, offset, line.digest), line

    def read(self, entry: Entry) -> Line:
        """Raises InputChangedError unless the same request is still there."""
        with reporting(BatchError, f"Cannot read {self.path}"), self.path.open("rb") as file:
            file.seek(entry.offset)
            raw = file.readline(MAX_LINE_BYTES + 1)
        try:
            line = _parse(raw, entry.number)
        except ValueError:
            line = None
        if line is None or line.digest != entry.digest:
            raise InputChangedError
        return line

    def has_changed(self) -> bool:
        """Whether the file was written since the last scan began."""
        return self._stamp() != self._scanned

    def wait_until_saved(self) -> None:
        before = None
        while (now := self._stamp()) != before:
            before = now
            time.sleep(SETTLE_SECONDS)

    def _stamp(self) -> Stamp:
        with reporting(BatchError, f"Cannot read {self.path}"):
            return stamp_of(self.path)


def quoted(custom_id: CustomId) -> str:
    """A `custom_id` as a message shows it."""
    return repr(custom_id if len(text := str(custom_id)) <= 80 else text[:77] + "...")


def _parse(raw: bytes, number: int) -> Line | None:
    """None for a blank line. Raises ValueError with the cause and the cure."""
    if len(raw) > MAX_LINE_BYTES:
        raise ValueError(f"it is longer than {MAX_LINE_BYTES >> 20} MiB. {_FORM}")
    try:
        text = raw.decode("utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save the file as UTF-8.") from None
    if not text:
        return None
    if text.startswith("["):
        raise ValueError(f"it starts a JSON array, and the input must be JSON Lines. {_FORM}")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if "}\r{" in text:
            raise ValueError("its requests are parted by CR alone. Save the file with LF or CRLF.") from None
        raise ValueError(f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). {_FORM}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError:
        digits = sys.get_int_max_str_digits()
        raise ValueError(f"it has a number of more than {digits:,} digits. Shorten it, or put it in quotes.") from None
    if sum(1 for _ in levels(value)) > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if not isinstance(value, dict):
        raise ValueError(f"it is not a JSON object. {_FORM}")
    custom_id, method, url, body = standard_form(value, number)
    if custom_id is None:
        raise ValueError(f"it needs a custom_id, which is a number or a string that is not empty. {_FORM}")
    return Line(custom_id, method, url, body)
