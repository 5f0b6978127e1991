"""Reads single rows of a matrix through the page cache, which suits small reads that repeat."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import ReadError
from mlxglm.experts.drives import Drive
from mlxglm.experts.reader import Reader
from mlxglm.formats.matrices import Matrix
from mlxglm.formats.shards import Extent


def read_rows(matrix: Matrix, rows: Sequence[int], reader: Reader) -> list[NDArray[np.uint8]]:
    """The rows' bytes from each of the matrix's parts."""
    drives, path = sorted(reader.drives, key=lambda drive: drive.dropped), matrix.parts[0].path

    def read() -> list[NDArray[np.uint8]]:
        return [_read_part(part, part.nbytes // matrix.rows, rows, drives) for part in matrix.parts]

    return reader.call(next(drive for drive in drives if path in drive.paths), path, read)


def _read_part(part: Extent, row_bytes: int, rows: Sequence[int], drives: Sequence[Drive]) -> NDArray[np.uint8]:
    offsets, cause = [part.offset + row * row_bytes for row in rows], ""
    for drive in (drive for drive in drives if part.path in drive.paths):
        try:
            return np.frombuffer(drive.read_rows(part.path, offsets, row_bytes), np.uint8)
        except OSError as error:
            cause = error.strerror or str(error)
    raise ReadError(f"Could not read {part.path}: {cause}. Check the drive, then run `mlxglm verify`.")
