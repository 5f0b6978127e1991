"""Reads single rows of a matrix through the page cache, which suits small reads that repeat."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mlxglm.errors import ReadError
from mlxglm.experts.drives import Drive
from mlxglm.experts.reader import Reader
from mlxglm.formats.matrices import Matrix


def read_rows(matrix: Matrix, rows: Sequence[int], reader: Reader) -> list[NDArray[np.uint8]]:
    """The rows' bytes from each of the matrix's parts."""
    parts: list[NDArray[np.uint8]] = []
    for path, start, nbytes in matrix.parts:
        row_bytes, cause = nbytes // matrix.rows, ""
        offsets = [start + row * row_bytes for row in rows]
        holders: list[Drive] = [drive for drive in reader.drives if path in drive.paths]
        for drive in sorted(holders, key=lambda holder: holder.dropped):
            try:
                data = reader.call(drive, path, partial(drive.read_rows, path, offsets, row_bytes))
                parts.append(np.frombuffer(data, np.uint8))
                break
            except OSError as error:
                cause = error.strerror or str(error)
        else:
            raise ReadError(f"Could not read {path}: {cause}. Check the drive, then run `mlxglm verify`.")
    return parts
