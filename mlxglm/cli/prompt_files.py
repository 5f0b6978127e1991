"""Text for a prompt, from a file or from stdin."""

import logging
import select
import sys
from contextlib import suppress
from pathlib import Path

from mlxglm.errors import RequestError, reporting
from mlxglm.sizes import MIB, format_size

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 * MIB
QUIET_SECONDS = 2  # before it says that it is waiting for a pipe


def read_file(path: Path) -> str:
    """The file's text, with its own line ends."""
    from mlxglm.replies.attachments import read_start

    if not (text := _text(read_start(path, MAX_FILE_BYTES + 1), str(path))).strip():
        raise RequestError(f"{path} is empty.")
    return text


def read_stdin() -> str:
    if sys.stdin is None:  # It is closed.
        return ""
    with suppress(OSError):
        if not select.select([sys.stdin], [], [], QUIET_SECONDS)[0]:
            log.info("Waiting for stdin, which is part of the prompt. If nothing is to come, add `< /dev/null`.")
    with reporting(RequestError, "Cannot read stdin", "If it has no input, add `< /dev/null`."):
        return _text(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "The input on stdin")


def _text(data: bytes, name: str) -> str:
    from mlxglm.replies.attachments import text_of

    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than {format_size(MAX_FILE_BYTES)}, which no context can hold.")
    return text_of(name, data)
