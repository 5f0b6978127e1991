"""One pool of memory for KV caches, passes and experts. The expert slab takes what the others leave."""

import gc
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Literal, Protocol

import mlx.core as mx

from mlxglm.errors import PoolFullError
from mlxglm.experts.pressure import PressureValve
from mlxglm.experts.slab import Slab
from mlxglm.experts.store import ExpertStore
from mlxglm.plan.memory import Plan
from mlxglm.sizes import format_size

# The slab takes room back once this many passes in a row have left it unused. Churn of wired buffers is linked to
# kernel panics, so the next span, turn or prompt should find the room still there.
QUIET_PASSES = 8

Use = Literal["kv", "idle_kv", "pass", "paused_pass"]


class IdleCaches(Protocol):
    def evict(self, *, only_saved: bool) -> bool:
        """Frees the least valuable idle cache, or returns False. With `only_saved`, it must also be on the disk."""


class Lease:
    """Room for the rows of a KV cache, or for the tokens of a pass. It ends with its last reference."""

    def __init__(self, pool: "MemoryPool", use: Use) -> None:
        self._pool, self.use, self.tokens = pool, use, 0

    def resize(self, tokens: int) -> None:
        """Call it before allocating, and never during a visit. Raises PoolFullError, and is then unchanged."""
        before, self.tokens = self.tokens, tokens
        if tokens > before:
            try:
                self._pool.make_room()
            except BaseException:
                self.tokens = before
                raise


class MemoryPool:
    """Any thread may read its figures. The rest is for the model's thread."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.costs, self.capacity_bytes = plan, plan.costs, plan.pool_bytes
        self.slab = Slab([], 0, [])
        self.idle_caches: IdleCaches | None = None
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._lock = threading.Lock()  # guards `_leases`
        self._recent_room: deque[int] = deque(maxlen=QUIET_PASSES)
        self._valve, self._cache_limit = PressureValve(), 0

    def fill(self, stores: Sequence[ExpertStore]) -> None:
        """Allocates a slab for the stores."""
        self._replace_slab(Slab(self.plan.blocks, len(self.plan.least_blocks), stores))
        self.slab.grow(self._slab_room())
        self.limit_cache()

    def empty(self) -> None:
        """Drops the slab and the idle caches that the disk has, and turns MLX's buffer cache off until `fill`."""
        while self._evict(only_saved=True):
            pass
        self.slab.freed = self.slab.allocated
        self._replace_slab(Slab([], 0, []))
        self._recent_room.clear()
        self._valve, self._cache_limit = PressureValve(), 0
        mx.set_cache_limit(0)

    def cap_slab(self, nbytes: int) -> None:
        """Keeps the slab within `nbytes` until more memory is free, as after pressure."""
        self._valve.hold(nbytes)

    def lease(self, use: Use, tokens: int = 0) -> Lease:
        lease = Lease(self, use)
        with self._lock:
            self._leases.add(lease)
        lease.resize(tokens)
        return lease

    def make_room(self) -> None:
        """Frees what the leases need: idle caches that the disk has, then experts, and last the other idle caches."""
        while self.slab.nbytes > self._slab_room() and self._evict(only_saved=True):
            pass
        while not self._fits() and self._evict(only_saved=False):
            pass
        if not self._fits():
            gc.collect()  # A cache that nobody uses may be part of a cycle.
        if self._fits():
            self.slab.shrink(self._slab_room())
            self.limit_cache()
        if not self._fits():
            raise PoolFullError(
                f"The KV caches and passes would take {format_size(self._demand())}, and the memory budget leaves "
                f"them {format_size(self.capacity_bytes - self.slab.least_bytes)}. Drop a cache, or raise the budget."
            )

    def grow_slab(self) -> None:
        """Gives the slab the room that has stayed unused. Call it as a pass begins, once that has its leases."""
        self.heed_pressure()
        while not self.slab.is_whole and self._evict(only_saved=True):
            pass
        self._recent_room.append(self._slab_room())
        self.slab.grow(min(self._recent_room))
        self.limit_cache()

    def heed_pressure(self) -> None:
        """Gives blocks back if macOS is short of memory. Call it often, but never during a visit."""
        self.slab.cancel_unused_read_ahead(self.largest_pass())
        self._valve.update(self.slab.nbytes, self.slab.whole_bytes)
        if self._valve.ceiling_bytes is not None and self.slab.nbytes > self._slab_room():
            while self._evict(only_saved=True):
                pass
            self.slab.shrink(self._slab_room())

    def limit_cache(self) -> None:
        """Sets the limit of MLX's buffer cache to suit the largest pass."""
        room = self.capacity_bytes - self._demand() - self.slab.nbytes
        if (limit := self.plan.cache_limit(room, self.largest_pass())) != self._cache_limit:
            mx.set_cache_limit(limit)
            if limit < self._cache_limit:
                mx.clear_cache()
            self._cache_limit = limit

    def could_hold(self, kv_rows: int, pass_tokens: int) -> bool:
        """Whether one more cache and pass would fit, once every idle cache and cached expert is gone."""
        tokens = self._tokens()
        tokens["kv"].append(kv_rows)
        tokens["pass"].append(pass_tokens)
        tokens["idle_kv"].clear()
        items = self._itemize(tokens)
        return items["kv"] + items["prefill"] + self.slab.least_bytes <= self.capacity_bytes

    def largest_pass(self) -> int:
        return max(self._tokens()["pass"], default=0)

    def division(self) -> dict[str, int]:
        """The bytes that each use takes now. They sum to the capacity."""
        items = {"experts": self.slab.nbytes, **self._itemize(self._tokens())}
        items["prefill"] += max(0, self._cache_limit - self.plan.fixed["allocator_cache"])
        return items | {"free": max(0, self.capacity_bytes - sum(items.values()))}

    def _replace_slab(self, slab: Slab) -> None:
        slab.allocated, slab.freed = self.slab.allocated, self.slab.freed
        self.slab = slab

    def _evict(self, *, only_saved: bool) -> bool:
        return self.idle_caches is not None and self.idle_caches.evict(only_saved=only_saved)

    def _slab_room(self) -> int:
        room = self.plan.slab_room(self.capacity_bytes - self._demand(), self.largest_pass())
        ceiling = self._valve.ceiling_bytes
        return room if ceiling is None else min(room, max(ceiling, self.plan.working_bytes))

    def _fits(self) -> bool:
        return self._demand() + self.slab.least_bytes <= self.capacity_bytes

    def _demand(self) -> int:
        return sum(self._itemize(self._tokens()).values())

    def _tokens(self) -> defaultdict[Use, list[int]]:
        tokens: defaultdict[Use, list[int]] = defaultdict(list)
        with self._lock:
            for lease in self._leases:
                tokens[lease.use].append(lease.tokens)
        return tokens

    def _itemize(self, tokens: defaultdict[Use, list[int]]) -> dict[str, int]:
        costs, passes = self.costs, tokens["pass"]
        return {
            "kv": costs.kv_bytes(sum(tokens["kv"])),
            "idle_kv": costs.kv_bytes(sum(tokens["idle_kv"])) + costs.state_token * sum(tokens["paused_pass"]),
            "prefill": costs.pass_bytes(
                sum(passes), max(passes, default=0), max([0, *tokens["kv"], *tokens["idle_kv"]])
            ),
        }
