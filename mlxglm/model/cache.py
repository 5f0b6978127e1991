"""What attention remembers of one sequence: a latent for each layer and token, and an indexer key in some layers."""

import mlx.core as mx

GROWTH_TOKENS = 256


def latent_name(layer: int) -> str:
    return f"latents.{layer}"


def index_key_name(layer: int) -> str:
    return f"index_keys.{layer}"


class LatentCache:
    """Rows from `length` on mean nothing and are overwritten, so lowering `length` is an exact rollback."""

    def __init__(self, dtype: mx.Dtype, capacity: int) -> None:
        self.dtype, self.capacity = dtype, capacity
        self.length = 0
        self.tables: dict[str, mx.array] = {}  # name -> [positions, width]

    def write(self, name: str, position: int, rows: mx.array) -> mx.array:
        """Store `rows` from `position` on, and return the table. A view of it kept alive makes the next write copy."""
        end = position + rows.shape[0]
        table = self.tables.get(name)
        if table is None or table.shape[0] < end:
            size = min(-(-end // GROWTH_TOKENS) * GROWTH_TOKENS, self.capacity)
            room = mx.zeros((size - (0 if table is None else table.shape[0]), rows.shape[1]), self.dtype)
            table = self.tables[name] = room if table is None else mx.concatenate([table, room])
        table[position:end] = rows.astype(self.dtype)
        return table
