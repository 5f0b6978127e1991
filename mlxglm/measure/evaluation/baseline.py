"""The file of `--save` and `--against`: one build's likeliest tokens at each place of a text.

It is three lines and three arrays. The lines are the format's name and version, the SHA-256 of all that follows, and a
JSON header. The arrays are a `Baseline`'s, little-endian.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import RequestError, reporting
from mlxglm.measure.evaluation.text import OPENING_TOKENS, ScoredText
from mlxglm.system.files import replacing

NAME, VERSION = b"mlxglm-eval", b"1"
TOP_TOKENS = 128
_SAVE_ELSEWHERE = "Give --save another place."


class Baseline(NamedTuple):
    model: str
    vocab: int  # rows of the model's output
    text: ScoredText
    top_ids: NDArray[np.int32]  # [tokens, top], the likeliest first
    logprobs: NDArray[np.float32]  # [tokens, top + 1]. The last is that of all other tokens together.


def check_writable(path: Path) -> None:
    """Raises RequestError now for a file that could not be written after the run."""
    with reporting(RequestError, f"Cannot write {path}", _SAVE_ELSEWHERE):
        if path.exists() and not path.is_file():
            raise RequestError(f"Cannot write {path}: it is a folder or a device. Give --save a file's name.")
        tempfile.NamedTemporaryFile(prefix=f".{path.name}", dir=path.parent).close()


def write_baseline(path: Path, baseline: Baseline) -> None:
    text, (tokens, top) = baseline.text, baseline.top_ids.shape
    header = {"model": baseline.model, "vocab": baseline.vocab, "tokens": tokens, "top": top}
    header |= {"text_sha256": text.text_sha256, "tokenizer_sha256": text.tokenizer_sha256}
    arrays = np.array(text.ids, "<i4"), baseline.top_ids.astype("<i4"), baseline.logprobs.astype("<f4")
    body = b"".join([json.dumps(header).encode(), b"\n", *(array.tobytes() for array in arrays)])
    with reporting(RequestError, f"Cannot write {path}", _SAVE_ELSEWHERE), replacing(path) as file:
        file.write(b"%s %s\n%s\n%s" % (NAME, VERSION, _checksum(body), body))


def read_baseline(path: Path) -> Baseline:
    cure = "Make it again with `mlxglm eval --save`."
    with reporting(RequestError, f"Cannot read {path}"), path.open("rb") as file:
        name, _, version = file.readline(64).rstrip(b"\n").partition(b" ")
        if name != NAME:
            raise RequestError(f"{path} is damaged, or is not a file that `mlxglm eval --save` wrote.")
        if version != VERSION and version.isdigit():
            raise RequestError(f"{path} is in format {int(version)}, which needs a newer mlxglm. {cure}")
        checksum, body = file.readline(128).rstrip(b"\n"), file.read()
    try:
        if (version, checksum) != (VERSION, _checksum(body)):
            raise ValueError
        return _parse(body)
    except (ValueError, TypeError, KeyError):
        raise RequestError(f"{path} is damaged. {cure}") from None


def check_comparable(path: Path, baseline: Baseline, text: ScoredText, vocab: int) -> None:
    """Raises RequestError unless the baseline has predictions for these very tokens."""
    saved = baseline.text
    if saved.text_sha256 != text.text_sha256:
        raise RequestError(f"{path} was saved for another text. Give the same --text as then.")
    is_same = saved.tokenizer_sha256 == text.tokenizer_sha256 and baseline.vocab == vocab
    if not is_same or saved.ids[: len(text.ids)] != text.ids[: len(saved.ids)]:
        raise RequestError(f"{path} was saved with another tokenizer or vocabulary, so the two cannot be compared.")
    if len(text.ids) > len(saved.ids):
        raise RequestError(f"{path} has only {len(saved.targets):,} tokens. Leave out --tokens, or lower it.")


def _parse(body: bytes) -> Baseline:
    line, _, data = body.partition(b"\n")
    header = json.loads(line)
    tokens, top = header["tokens"], header["top"]
    ids, top_ids, logprobs = np.split(np.frombuffer(data, "<i4"), np.cumsum([OPENING_TOKENS + tokens, tokens * top]))
    text = ScoredText(ids.tolist(), header["text_sha256"], header["tokenizer_sha256"])
    arrays = top_ids.reshape(tokens, top), logprobs.view("<f4").reshape(tokens, top + 1)
    return Baseline(header["model"], header["vocab"], text, *arrays)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
