"""Reads single rows of a matrix through the page cache, which suits small reads that repeat."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import ReadError
from mlxglm.experts.drives import Drive
from mlxglm.formats.matrices import Matrix
from mlxglm.formats.shards import Extent


def read_rows(matrix: Matrix, rows: Sequence[int], drives: Sequence[Drive]) -> list[NDArray[np.uint8]]:
    """The rows' bytes from each of the matrix's parts."""
    return [_read_part(part, part.nbytes // matrix.rows, rows, drives) for part in matrix.parts]


def _read_part(part: Extent, row_bytes: int, rows: Sequence[int], drives: Sequence[Drive]) -> NDArray[np.uint8]:
    cause = "the file is shorter than when it was opened"
    for path in (drive.paths[part.path] for drive in drives if part.path in drive.paths):
        try:
            with Path(path).open("rb", buffering=0) as file:
                data = b"".join([os.pread(file.fileno(), row_bytes, part.offset + row * row_bytes) for row in rows])
        except OSError as error:
            cause = error.strerror or str(error)
            continue
        if len(data) == len(rows) * row_bytes:
            return np.frombuffer(data, np.uint8)
    raise ReadError(f"Could not read {part.path}: {cause}. Check the drive, then run `mlxglm verify`.")
