"""Where matrices land in a buffer when they are read without a copy.

Uncached reads move whole pages, and tensors start anywhere. So each run of neighbouring tensors is read with the
pages around it, and the layout records where in the buffer each one ended up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlxglm.checkpoint.encodings import Encoding, Matrix

PAGE = 16384  # Apple silicon's, and a multiple of every other's
ALIGNMENT = 8  # what kernels may assume of a tensor's address


class Read(NamedTuple):
    """Whole pages of a file, which hold one run of tensors."""

    path: str
    offset: int
    nbytes: int
    at: int  # in the buffer
    lead: int  # bytes before the run
    used: int  # the run's own bytes; the pages after it may pass the end of the file

    @property
    def shift(self) -> int:
        """How far down the run must move after the read. Only MLX's writer, which pads nothing, makes this non-zero."""
        return self.lead % ALIGNMENT


class Placement(NamedTuple):
    rows: int
    cols: int
    encoding: Encoding
    offsets: tuple[int, ...]  # bytes into the buffer: weights, then scales and biases where the encoding has them


class Layout(NamedTuple):
    reads: tuple[Read, ...]
    placements: tuple[Placement, ...]
    nbytes: int  # of the buffer
    used: int  # of them, the matrices' own


def lay_out(matrices: Sequence[Matrix]) -> Layout:
    runs: list[list[int]] = []  # offset, length
    paths: list[str] = []
    found = {}
    for part in sorted(part for matrix in matrices for part in matrix.parts):
        path, offset, nbytes = part
        if not (runs and paths[-1] == path and sum(runs[-1]) == offset and runs[-1][1] % ALIGNMENT == 0):
            runs.append([offset, 0])
            paths.append(path)
        found[part] = len(runs) - 1, runs[-1][1]
        runs[-1][1] += nbytes

    reads, starts, end = [], [], 0
    for path, (offset, used) in zip(paths, runs, strict=True):
        lead = offset % PAGE
        nbytes = -(-(lead + used) // PAGE) * PAGE
        reads.append(Read(path, offset - lead, nbytes, end, lead, used))
        starts.append(end + lead - lead % ALIGNMENT)
        end += nbytes
    placements = [
        Placement(rows, cols, encoding, tuple([starts[run] + within for run, within in map(found.__getitem__, parts)]))
        for rows, cols, encoding, parts in matrices
    ]
    return Layout(tuple(reads), tuple(placements), end, sum(used for _, used in runs))
