"""Cutting a pass's rows into pieces whose working memory is bounded."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx

from mlxglm.formats.config import Config
from mlxglm.model.cache import KVCache
from mlxglm.tiles import SCORE_FLOATS, TILE_TOKENS


@dataclass(eq=False)
class Segment:
    """The tokens that one sequence adds in a pass."""

    cache: KVCache
    start: int  # the first one's position
    count: int
    selections: dict[int, mx.array] = field(default_factory=dict)  # the last indexer's, by each group's first position

    def joined_selections(self) -> mx.array:
        return mx.concatenate(list(self.selections.values()))


class Queries(NamedTuple):
    """A group that attends together."""

    rows: slice  # of the tile
    start: int
    end: int
    sparse: bool
    closes_batch: bool = False  # Evaluate after it, so that the scores in flight stay within the plan.


class Stretch(NamedTuple):
    """The part of a segment that lies in one tile."""

    segment: Segment
    rows: slice  # of the tile
    start: int
    groups: list[Queries]


class Tile(NamedTuple):
    positions: mx.array
    stretches: list[Stretch]


def cut_into_tiles(c: Config, segments: Sequence[Segment], *, sparse: bool) -> list[Tile]:
    """Tile `i` holds the pass's rows from `i * TILE_TOKENS` on."""
    tiles: list[tuple[list[int], list[Stretch]]] = []
    for segment in segments:
        start, last = segment.start, segment.start + segment.count
        while start < last:
            if not tiles or len(tiles[-1][0]) == TILE_TOKENS:
                tiles.append(([], []))
            positions, stretches = tiles[-1]
            row, end = len(positions), min(last, start + TILE_TOKENS - len(positions))
            groups = list(_groups(c, row - start, start, end, c.index_topk if sparse else end))
            stretches.append(Stretch(segment, slice(row, row + end - start), start, groups))
            positions += range(start, end)
            start = end
    for _, stretches in tiles:
        _mark_batches(c, stretches)
    return [Tile(mx.array(positions), stretches) for positions, stretches in tiles]


def _floats_per_query(c: Config, end: int, *, sparse: bool) -> int:
    return max(c.index_heads * end, c.index_topk * c.latent_dim) if sparse else c.heads * end


def _mark_batches(c: Config, stretches: list[Stretch]) -> None:
    places = [(stretch.groups, i) for stretch in stretches for i in range(len(stretch.groups))]
    floats = 0
    for groups, i in places[:-1]:
        _, start, end, sparse, _ = groups[i]
        widened = end * (c.index_dim if sparse else c.latent_dim)
        floats += widened + (end - start) * _floats_per_query(c, end, sparse=sparse)
        if floats > SCORE_FLOATS // 8:
            groups[i], floats = groups[i]._replace(closes_batch=True), 0


def _groups(c: Config, row_offset: int, start: int, end: int, first_sparse: int) -> Iterator[Queries]:
    while start < end:
        sparse = start >= first_sparse
        most = max(1, SCORE_FLOATS // _floats_per_query(c, end, sparse=sparse))
        stop = min(start + most, end if sparse else min(end, first_sparse))
        yield Queries(slice(start + row_offset, stop + row_offset), start, stop, sparse)
        start = stop


def by_tiles(compute: Callable[..., mx.array], *arrays: mx.array) -> mx.array:
    """`compute(tile number, *rows of each array)` for each tile, as one array shaped like the first.

    A single tile stays lazy. Several are evaluated one by one, which also keeps clear of the GPU's watchdog.
    """
    if arrays[0].shape[0] <= TILE_TOKENS:
        return compute(0, *arrays)
    result = mx.zeros_like(arrays[0])
    for number, first in enumerate(range(0, result.shape[0], TILE_TOKENS)):
        rows = slice(first, first + TILE_TOKENS)
        result[rows] = compute(number, *(array[rows] for array in arrays))
        mx.eval(result)
        mx.synchronize()  # Metal holds on to the buffer a moment longer, and the next write would copy it.
    return result


def take(x: mx.array, rows: slice) -> mx.array:
    """`x[rows]`, without the cost of building a slice that would take everything."""
    return x if rows.stop - rows.start == x.shape[0] else x[rows]
