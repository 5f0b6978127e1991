"""The text of a file that a user gives: UTF-8, or a PDF."""

import base64
import json
import threading
from contextlib import closing, suppress
from pathlib import Path

from mlxglm.errors import RequestError
from mlxglm.replies.conversations import Attachment
from mlxglm.sizes import MIB, format_size
from mlxglm.system.child import Child, ChildError

MAX_FILE_BYTES = 32 * MIB
PDF_SECONDS, PDF_BYTES = 30, 512 * MIB  # of processor time and of memory

_pdf_lock = threading.Lock()  # One at a time, so that PDF_BYTES bounds them all.


def read_attachment(name: str, data: bytes) -> Attachment:
    """Blocking. Raises `RequestError`, with the name and the cause, for a file that has no text to give."""
    if len(data) > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than {format_size(MAX_FILE_BYTES)}.")
    if not (text := text_of(name, data)).strip():
        raise RequestError(f"{name} is empty.")
    return Attachment(name=name, text=text.replace("\r\n", "\n").replace("\r", "\n"))


def read_start(path: Path, nbytes: int) -> bytes:
    """No more than that, since a device may never end."""
    try:
        with path.open("rb") as file:
            return file.read(nbytes)
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def text_of(name: str, data: bytes) -> str:
    """With its own line ends, and without a BOM."""
    if data.startswith(b"%PDF-") or (data and name.lower().endswith(".pdf")):
        return _pdf_text(name, data)
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:  # UTF-16 and many binary files are valid UTF-8 too.
            return data.decode("utf-8-sig")
    raise RequestError(f"{name} is not UTF-8 text or a PDF. Save it as UTF-8.")


def _pdf_text(name: str, data: bytes) -> str:
    try:
        with _pdf_lock, closing(Child(Path(__file__).with_name("pdf_child.py"), "read_pdf")) as child:
            result = json.loads(child.call(b'"%b"' % base64.b64encode(data), PDF_SECONDS, PDF_BYTES))
    except ChildError as error:
        raise RequestError(f"Reading {name} {error}. Split it, or copy its text into a text file.") from None
    if "problem" in result:
        raise RequestError(f"{name} {result['problem']}")
    return str(result["text"])
