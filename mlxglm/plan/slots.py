"""The sizes of expert slots, and how many there are of each. The plan counts them and the store allocates them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from mlxglm.formats.layout import Layout


def slot_sizes(layouts: Mapping[int, Iterable[Layout]]) -> dict[int, int]:
    """The bytes of a slot for each layer. Layers whose experts are equally large share a size."""
    own_bytes, room = {}, Counter[int]()
    for layer, experts in layouts.items():
        used, paged = zip(*((layout.used, layout.nbytes) for layout in experts), strict=True)
        own_bytes[layer] = max(used)
        room[max(used)] = max(room[max(used)], *paged)
    return {layer: room[nbytes] for layer, nbytes in own_bytes.items()}


def divide_slots(sizes: tuple[int, ...], slots: int) -> dict[int, int]:
    """How many of `slots` have each size, the largest first. Every layer, whose sizes these are, gets an equal share.

    A hit saves as many bytes as its slot takes, so no size is worth more than another.
    """
    counts, layers, given = {}, 0, 0
    for size, sharers in _layers_by_size(sizes):
        layers += sharers
        counts[size] = slots * layers // len(sizes) - given
        given += counts[size]
    return counts


@lru_cache(64)
def _layers_by_size(sizes: tuple[int, ...]) -> list[tuple[int, int]]:
    return sorted(Counter(sizes).items(), reverse=True)
