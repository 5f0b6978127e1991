"""The prompt cache's tier in memory."""

from collections.abc import Iterable

from mlxglm.prompt_cache.entry import Entry

# A conversation outlives this many times its own length in other tokens, so side requests make room for each other.
CREDIT = 16


class MemoryTier:
    """Evicts the entry that expires first, and among one conversation's the last, so what stays is a prefix."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._children: dict[str, dict[str, Entry]] = {}
        self._ranks: dict[tuple[str, str], tuple[int, int]] = {}  # (parent, key) -> (expiry, -depth)
        self._used_bytes = 0
        self._clock = 0  # tokens stored so far

    def get(self, parent: str, key: str) -> Entry | None:
        return self._children.get(parent, {}).get(key)

    def children(self, parent: str) -> Iterable[Entry]:
        return list(self._children.get(parent, {}).values())

    def expiry(self, conversation_tokens: int) -> int:
        return self._clock + CREDIT * conversation_tokens

    def put(self, entry: Entry, expiry: int, depth: int) -> None:
        """Stores the entry, or raises its rank if it is there. Then evicts the lowest ranks, which may include it."""
        name, rank = (entry.parent, entry.key), (expiry, -depth)
        if name not in self._ranks:
            self._children.setdefault(entry.parent, {})[entry.key] = entry
            self._used_bytes += entry.nbytes
            self._clock += len(entry.tokens)
        self._ranks[name] = max(rank, self._ranks.get(name, rank))
        while self._used_bytes > self.capacity_bytes:
            self.remove(*min(self._ranks, key=self._ranks.__getitem__))

    def clear(self) -> None:
        for parent, key in list(self._ranks):
            self.remove(parent, key)

    def remove(self, parent: str, key: str) -> None:
        if self._ranks.pop((parent, key), None) is not None:
            self._used_bytes -= self._children[parent].pop(key).nbytes
            if not self._children[parent]:
                del self._children[parent]
