"""Reads a PDF's text. It runs in a child process, since a small file can take any time and memory."""

import base64
import io
import logging.handlers
import re
import sys
import unicodedata

import pypdf
from pypdf.errors import FileNotDecryptedError, LimitReachedError


def read_pdf(encoded: str) -> dict[str, str]:
    """Takes the file as base64. Gives its `text`, or a `problem` that follows its name in a sentence."""
    logging.getLogger("pypdf").addHandler(complaints := logging.handlers.BufferingHandler(sys.maxsize))
    damaged = {"problem": "is damaged, or is not a PDF. Download it or save it again."}
    try:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(io.BytesIO(base64.b64decode(encoded))).pages]
    except FileNotDecryptedError:
        return {"problem": "needs a password. Open it, and print it to a new PDF without one."}
    except (LimitReachedError, MemoryError):
        return {"problem": "unpacks to more than can be read. Copy its text into a text file."}
    except Exception:  # Damage raises errors of every kind.
        return damaged
    if not any(pages):
        scanned = {"problem": "has no text. If it is a scan, run text recognition (OCR) on it first."}
        return damaged if complaints.buffer else scanned
    text = "\n\n".join(page or f"[Page {number} has no text that can be read.]" for number, page in enumerate(pages, 1))
    text = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    return {"text": re.sub("[\0\ud800-\udfff]", "\ufffd", text)}
