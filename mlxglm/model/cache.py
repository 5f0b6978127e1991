"""The KV cache of one sequence: an MLA latent for each layer and token, and an indexer key in some layers."""

from typing import Any

import mlx.core as mx
from numpy.typing import NDArray

from mlxglm.ops.host import to_host

GROWTH_TOKENS = 256


def latent_name(layer: int) -> str:
    return f"latents.{layer}"


def index_key_name(layer: int) -> str:
    return f"index_keys.{layer}"


class KVCache:
    """Rows from `length` on mean nothing and are overwritten, so committing a lower length is an exact rollback."""

    def __init__(self, dtype: mx.Dtype, capacity: int, expected: int) -> None:
        """Tables start with room for `expected` tokens, and grow up to `capacity`."""
        self.dtype, self._capacity, self._expected = dtype, capacity, expected
        self._length = 0
        self.tables: dict[str, mx.array] = {}  # name -> [positions, width]
        self.first_rows: dict[str, int] = {}  # for a table that lacks its earlier rows, as the MTP layer's may

    @property
    def length(self) -> int:
        return self._length

    def commit(self, length: int) -> None:
        """Declares the first `length` rows of every table valid. Nothing else changes the length."""
        self._length = length

    def write(self, name: str, position: int, rows: mx.array) -> mx.array:
        """Store `rows` from `position` on, and return the table. A view of it kept alive makes the next write copy."""
        end = position + rows.shape[0]
        table = self._table(name, end, rows.shape[1])
        table[position:end] = rows.astype(self.dtype)
        return table

    def view(self, name: str, start: int, end: int) -> NDArray[Any]:
        """Rows of a table, not copied."""
        return to_host(self.tables[name])[start:end]

    def restore(self, name: str, position: int, rows: NDArray[Any]) -> None:
        """Like `write`, from the host and at once. No evaluation may be in flight."""
        end = position + len(rows)
        to_host(self._table(name, end, rows.shape[1]))[position:end] = rows

    def _table(self, name: str, length: int, width: int) -> mx.array:
        table = self.tables.get(name)
        if table is None or table.shape[0] < length:
            size = min(-(-max(length, self._expected) // GROWTH_TOKENS) * GROWTH_TOKENS, self._capacity)
            room = mx.zeros((size - (0 if table is None else table.shape[0]), width), self.dtype)
            table = self.tables[name] = room if table is None else mx.concatenate([table, room])
        return table
