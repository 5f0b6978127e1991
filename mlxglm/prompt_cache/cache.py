"""Finds, restores and saves prefixes, as chains of blocks, and prefills that were paused."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from mlxglm.errors import NonFiniteError
from mlxglm.loading.build import Loaded
from mlxglm.model.cache import KVCache, latent_name
from mlxglm.model.sweep import Stack, Sweep
from mlxglm.model.tiling import Segment
from mlxglm.prompt_cache.claims import Claim
from mlxglm.prompt_cache.disk import DiskTier
from mlxglm.prompt_cache.entry import CacheEntry
from mlxglm.prompt_cache.keys import BLOCK_TOKENS, PAUSED, ROOT, key_of, shared_length
from mlxglm.prompt_cache.memory import MemoryTier
from mlxglm.prompt_cache.paused import is_worth_resuming, paused_entry, resumed_sweep
from mlxglm.prompt_cache.scope import ScopeFinder
from mlxglm.system.folders import prompts_folder

log = logging.getLogger(__name__)

DROP_SECONDS = 0.5


class PromptCache:
    """Keeps KV rows in memory and on disk, in blocks of up to BLOCK_TOKENS tokens. Any prefix of a block is usable.

    An MTP row also depends on the token after its own, so with MTP a block lists one token more than it has rows.
    Entries saved with and without MTP lie in two scopes. Each engine writes to its own, and reads from both.
    """

    def __init__(self, loaded: Loaded) -> None:
        model, settings = loaded.model, loaded.plan.settings
        self._lookahead = 1 if model.mtp else 0
        self._tables = model.stack.cache_tables(model.config.layers + self._lookahead)
        self._mtp_table = latent_name(model.config.layers) if model.mtp else None
        self._root, self._limit_bytes, self.times_cleared = prompts_folder(settings.cache_dir), settings.cache_size, 0
        self._queue_bytes, self._row_bytes = loaded.plan.fixed["prefix_cache"], loaded.plan.costs.kv_bytes(1)
        self.memory = model.pool.idle_caches = MemoryTier(model.pool, self._lookahead, self._disk_holds)
        self.disk: DiskTier | None = None
        self._drop_at = 0.0
        if settings.prompt_cache != "memory":
            self._scopes = ScopeFinder(self._root, loaded)
            self.disk = self._open_disk(mtp=bool(self._lookahead))
            self.disk.describe()
            with closing(self._open_disk(mtp=not self._lookahead)) as other:
                other.describe()
            self.epoch()  # which starts to watch the folder

    @property
    def saves_to_disk(self) -> bool:
        return self.disk is not None and self.disk.saving

    def epoch(self) -> int:
        """A number that grows when the user has cleared the cache. Save nothing that began under an earlier one."""
        if self.disk and self.disk.was_cleared():
            self.memory.clear()
            self.times_cleared += 1
        return self.times_cleared

    def drop_deleted(self) -> None:
        """Frees the memory of what any process has cleared or deleted. Call it often."""
        if time.monotonic() >= self._drop_at:
            self._drop_at = time.monotonic() + DROP_SECONDS
            self.epoch()
            self.memory.drop_revoked()

    def restore(self, prompt: Sequence[int], empty: KVCache, claim: Claim, max_rows: int) -> KVCache:
        """A cache that holds the longest known prefix of up to `max_rows` tokens: `empty`, or an earlier turn's."""
        self.memory.drop_revoked()
        if self.disk and claim.owners:
            blocks = (key for _, key, _ in _chain(prompt, len(prompt) - 1, self._lookahead))
            self.disk.claim(claim, [key_of(PAUSED, prompt), *blocks])
        divergence_points = self.memory.divergence_points(prompt)
        cache = self.memory.start(prompt, empty, claim, max_rows)
        try:
            if self.disk:
                divergence_points += self._restore(self.disk, self._lookahead, prompt, cache, max_rows)
                self._renew(self.disk, prompt, cache.length)
            if self.disk and cache.length < max_rows:
                with closing(self._open_disk(mtp=not self._lookahead)) as other:
                    divergence_points += self._restore(other, 1 - self._lookahead, prompt, cache, max_rows)
        except BaseException:
            self.memory.drop(cache)
            raise
        if 0 < cache.length <= max(divergence_points, default=0):
            log.info("The prompt differs from the cached one at token %d of %d.", max(divergence_points), len(prompt))
        self.memory.extend(cache, prompt, cache.length)
        return cache

    def save(
        self, tokens: Sequence[int], cache: KVCache, rows: int, claim: Claim, *, saved: int = 0, pin: bool = False
    ) -> None:
        """Keeps the cache's first `rows` rows, of which the first `saved` were restored or saved before.

        `tokens` has at least one more. A later block that is on the disk is written again, since it may be damaged.
        """
        if not CacheEntry("", "", (), {name: cache.view(name, saved, rows) for name in self._tables}).is_finite:
            raise NonFiniteError("KV cache")
        self.memory.extend(cache, tokens, rows)
        if not (self.disk and self.disk.saving):
            return
        chain: list[tuple[str, str]] = []
        for parent, key, ids in _chain(tokens, rows, self._lookahead):
            start, end = len(chain) * BLOCK_TOKENS, min((len(chain) + 1) * BLOCK_TOKENS, rows)
            chain.append((parent, key))
            if (pin or self._disk_holds(start * self._row_bytes)) and not (end <= saved and self.disk.has(parent, key)):
                arrays = {name: cache.view(name, start, end).copy() for name in self._tables}
                self.disk.put(CacheEntry(parent, key, ids, arrays), claim)
                if start < saved < end:  # It extends the conversation's last block.
                    self.disk.remove(parent, key_of(parent, ids[: saved - start + self._lookahead]))
        self.disk.claim(claim, (key for _, key in chain))
        self.disk.touch(chain, pin=pin, is_whole=rows == len(tokens) - 1)

    def pause(
        self, prompt: Sequence[int], sweep: Sweep, segment: Segment, claim: Claim, *, keep_in_memory: bool
    ) -> None:
        """Keeps an unfinished sweep's state for one segment. It is evicted before the prefix that it continues."""
        entry = paused_entry(prompt, sweep, segment)
        if not entry.is_finite:
            raise NonFiniteError("KV cache")
        if self.disk and self._disk_holds(entry.nbytes):
            self.disk.put(entry, claim)
            self._renew(self.disk, prompt, segment.start)
            self.disk.flush()  # The entry holds views of the cache.
        if keep_in_memory and not self._disk_holds(entry.nbytes):
            state = {name: view.copy() for name, view in entry.arrays.items() if name not in self._tables}
            share_done = sweep.layers_done / len(sweep.stack.layers)
            self.memory.pause(segment.cache, entry._replace(arrays=state), segment.count, share_done)

    def resume(self, prompt: Sequence[int], cache: KVCache, stack: Stack) -> Sweep | None:
        """The sweep that was paused for this prompt, unless starting afresh from the restored prefix is less work."""
        key, entry = key_of(PAUSED, prompt), self.memory.take_paused(cache)
        if entry is None and self.disk and (entry := self.disk.get(PAUSED, key)) is None:
            with closing(self._open_disk(mtp=not self._lookahead)) as other:
                entry = other.get(PAUSED, key)
        if entry is None or not is_worth_resuming(entry, cache.length, len(stack.layers)):
            return None
        sweep = resumed_sweep(entry, cache, stack)
        cache.rewind(sweep.segments[0].start)
        self.memory.extend(cache, prompt, cache.length)
        return sweep

    def forget_pause(self, prompt: Sequence[int]) -> None:
        if self.disk:
            self.disk.remove(PAUSED, key := key_of(PAUSED, prompt))
            with closing(self._open_disk(mtp=not self._lookahead)) as other:
                if other.has(PAUSED, key):
                    other.remove(PAUSED, key)

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def _disk_holds(self, nbytes: int) -> bool:
        return self.disk is not None and self.disk.saving and nbytes < self.disk.limit_bytes

    def _open_disk(self, *, mtp: bool) -> DiskTier:
        return DiskTier(self._root, self._scopes.find(mtp=mtp), self._limit_bytes, self._queue_bytes)

    def _restore(
        self, disk: DiskTier, lookahead: int, prompt: Sequence[int], cache: KVCache, max_rows: int
    ) -> list[int]:
        """Extends the cache with blocks from the disk. Returns the positions at which one differed from the prompt."""
        length, divergence_points = cache.length, []
        start = length - length % BLOCK_TOKENS
        parent = [ROOT, *(key for _, key, _ in _chain(prompt, start, lookahead))][-1]
        while entry := _best_block(disk, parent, prompt[start : start + BLOCK_TOKENS + lookahead], lookahead):
            shared = shared_length(entry.tokens, prompt[start : start + len(entry.tokens)])
            rows = min(shared - lookahead, max_rows - start)
            if start + rows <= length:
                break
            self._write_rows(entry, slice(length - start, rows), cache, length)
            if shared < len(entry.tokens) and start + shared < len(prompt):
                divergence_points.append(start + shared)
            parent, length = entry.key, start + rows
            if rows < BLOCK_TOKENS:
                break
            start = length
        cache.commit(length)
        return divergence_points

    def _write_rows(self, entry: CacheEntry, rows: slice, cache: KVCache, position: int) -> None:
        """An MTP row that was never computed is all zeros, and the head attends only to the rows after such ones."""
        for name in self._tables:
            values = entry.arrays[name][rows] if name in entry.arrays else 0 * entry.arrays[self._tables[0]][rows]
            cache.restore(name, position, values)
            if name == self._mtp_table and (absent := np.flatnonzero(~values.any(axis=1))).size:
                cache.first_rows[name] = position + int(absent[-1]) + 1

    def _renew(self, disk: DiskTier, prompt: Sequence[int], rows: int) -> None:
        """Marks the blocks that hold the prompt's first `rows` rows as used now."""
        chain: list[tuple[str, str]] = []
        parent = ROOT
        for start in range(0, rows, BLOCK_TOKENS):
            wanted = prompt[start : start + BLOCK_TOKENS + self._lookahead]
            is_whole = start + BLOCK_TOKENS <= rows
            key = key_of(parent, wanted) if is_whole else next(_matches(disk, parent, wanted, 0), ROOT)
            chain.append((parent, key))
            parent = key
        disk.touch(chain, pin=False)


def _chain(tokens: Sequence[int], rows: int, lookahead: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The parent, the key and the tokens of each block."""
    parent = ROOT
    for start in range(0, rows, BLOCK_TOKENS):
        ids = tuple(tokens[start : min(start + BLOCK_TOKENS, rows) + lookahead])
        key = key_of(parent, ids)
        yield parent, key, ids
        parent = key


def _matches(disk: DiskTier, parent: str, wanted: Sequence[int], least: int) -> Iterator[str]:
    """The keys of the children of `parent` that share more than `least` tokens with `wanted`, the best first."""
    scored = [(shared_length(child.tokens, wanted), child.key) for child in disk.children(parent)]
    return (key for shared, key in sorted(scored, reverse=True) if shared > least)


def _best_block(disk: DiskTier, parent: str, wanted: Sequence[int], lookahead: int) -> CacheEntry | None:
    if exact := disk.get(parent, key_of(parent, wanted)):
        return exact
    return next(filter(None, (disk.get(parent, key) for key in _matches(disk, parent, wanted, lookahead))), None)
