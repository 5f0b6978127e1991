"""The kernels' work at GLM-5.2's real shapes, described without MLX or any data."""

from typing import NamedTuple

from mlxglm.checkpoint.encodings import Encoding
from mlxglm.checkpoint.layout import Placement

HIDDEN = 6144
INDEX_HEADS, INDEX_DIM, INDEX_COUNT = 32, 128, 2048


class Mlps(NamedTuple):
    tasks: int
    tokens: int
    encoding: str
    width: int = 2048

    def placements(self) -> list[Placement]:
        return _place(self.encoding, (self.width, HIDDEN), (self.width, HIDDEN), (HIDDEN, self.width))


class Linear(NamedTuple):
    tokens: int
    encoding: str
    rows: int
    cols: int

    def placements(self) -> list[Placement]:
        return _place(self.encoding, (self.rows, self.cols))


class Select(NamedTuple):
    tokens: int
    positions: int
    dtype: str = "float16"


class TopK(NamedTuple):
    """After MLX's own product, on scores that take few values and so tie at the cut."""

    tokens: int
    positions: int


Case = Mlps | Linear | Select | TopK

CASES: list[Case] = [
    *(Mlps(8, tokens, "int4-g64") for tokens in range(1, 9)),
    *(Mlps(tasks, tokens, encoding) for encoding in ("int4-row", "int8") for tasks, tokens in ((8, 1), (3, 8))),
    Mlps(1, 2, "int4-g64", width=12288),
    Linear(1, "int8-flipped", 154880, HIDDEN),
    Linear(2, "int4-g64", 576, HIDDEN),
    Linear(1, "int4-g64", 16384, 2048),
    Linear(8, "int4-row", HIDDEN, 16384),
    Select(1, 32768),
    Select(1, 131072),
    Select(1, 1048576),
    Select(8, 2057, "float32"),
    TopK(1, 131071),
    TopK(64, 32771),
    TopK(512, 4099),
]


def word_count(placements: list[Placement]) -> int:
    rows, cols, encoding, (_, scales) = placements[-1]
    return scales // 4 + rows * cols // encoding.group


def _place(name: str, *shapes: tuple[int, int]) -> list[Placement]:
    placements, end = [], 8  # the least alignment that a slot promises
    for rows, cols in shapes:
        encoding = {
            "int4-g64": Encoding("symmetric", 4, 64),
            "int4-row": Encoding("symmetric", 4, cols),
            "int8": Encoding("symmetric", 8, cols, signed=True),
            "int8-flipped": Encoding("symmetric", 8, cols),
        }[name]
        scales = end + rows * cols * encoding.bits // 8
        placements.append(Placement(rows, cols, encoding, (end, scales)))
        end = scales + 4 * rows * cols // encoding.group
    return placements
