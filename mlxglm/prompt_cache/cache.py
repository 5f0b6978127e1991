"""Finds, restores and saves prefixes, as chains of blocks, and prefills that were paused."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from mlxglm.errors import NonFiniteError
from mlxglm.loading.build import Loaded
from mlxglm.model.cache import KVCache, latent_name
from mlxglm.model.sweep import Stack, Sweep
from mlxglm.model.tiling import Segment
from mlxglm.prompt_cache.disk import DiskTier
from mlxglm.prompt_cache.entry import Entry
from mlxglm.prompt_cache.folder import cache_root
from mlxglm.prompt_cache.keys import BLOCK_TOKENS, PAUSED, ROOT, key_of, shared_length
from mlxglm.prompt_cache.memory import MemoryTier
from mlxglm.prompt_cache.paused import is_worth_resuming, paused_entry, resumed_sweep
from mlxglm.prompt_cache.scope import ScopeFinder
from mlxglm.settings import Settings

log = logging.getLogger(__name__)

Tiers = Sequence[MemoryTier | DiskTier]


class PromptCache:
    """A block holds the rows of up to BLOCK_TOKENS tokens, and any leading part of it can be used.

    An MTP row also depends on the token after its own, so with MTP a block lists one token more than it has rows.
    Entries saved with and without MTP lie in two scopes. Each engine writes to its own, and reads from both.
    """

    def __init__(self, loaded: Loaded, settings: Settings) -> None:
        model, allowance, self._settings = loaded.model, loaded.plan.items["prefix_cache"], settings
        self._lookahead = 1 if model.mtp else 0
        self._tables = model.stack.cache_tables(model.config.layers + self._lookahead)
        self._mtp_table = latent_name(model.config.layers) if model.mtp else None
        self._root, self._sources, self.times_cleared = cache_root(settings.cache_dir), loaded.sources, 0
        self._queue_bytes = 0 if settings.prompt_cache == "memory" else allowance // 4
        self._memory = MemoryTier(allowance - self._queue_bytes)
        self.disk: DiskTier | None = None
        self.attach(loaded)

    @property
    def saves_to_disk(self) -> bool:
        return self.disk is not None and self.disk.saving

    def attach(self, loaded: Loaded) -> None:
        """Serves `loaded`, which is the same model loaded again. Entries stay only if its files are surely the same."""
        before, self._sources = self._sources.files, loaded.sources
        if not all(file.is_same(before[path]) for path, file in self._sources.files.items()):
            self._memory.clear()
        self.epoch()
        self.close()
        if self._settings.prompt_cache != "memory":
            self._scopes = ScopeFinder(self._root, loaded, self._settings)
            self.disk = self._open_disk(mtp=bool(self._lookahead))
            self.disk.describe()
            self.epoch()  # which starts to watch the folder

    def epoch(self) -> int:
        """A number that grows when the user has cleared the cache. Save nothing that began under an earlier one."""
        if self.disk and self.disk.was_cleared():
            self._memory.clear()
            self.times_cleared += 1
        return self.times_cleared

    def restore(self, prompt: Sequence[int], cache: KVCache) -> int:
        """Writes the longest known prefix into an empty cache, and returns its length. The last token never counts."""
        length = self._restore(self._tiers, self._lookahead, prompt, cache, 0)
        self._renew(prompt, length)
        if self.disk and length < len(prompt) - 1:
            with closing(self._open_disk(mtp=not self._lookahead)) as other:
                length = self._restore([other], 1 - self._lookahead, prompt, cache, length)
        return length

    def save(self, tokens: Sequence[int], cache: KVCache, rows: int, *, saved: int = 0, pin: bool = False) -> None:
        """Keeps the cache's first `rows` rows, of which the first `saved` were restored or saved before.

        `tokens` has at least one more. A later block that is on the disk is written again, since it may be damaged.
        """
        chain, chain_bytes, expiry, disk = [], 0, self._memory.expiry(rows), self.disk if self.saves_to_disk else None
        for depth, (parent, key, ids) in enumerate(_chain(tokens, rows, self._lookahead)):
            chain.append((parent, key))
            start, end = depth * BLOCK_TOKENS, min((depth + 1) * BLOCK_TOKENS, rows)
            entry = in_memory = self._memory.get(parent, key)
            fits_disk = disk and (pin or chain_bytes < disk.limit_bytes)
            for_disk = disk and fits_disk and not ((end <= saved or in_memory) and disk.has(parent, key))
            views = {name: cache.view(name, start, end) for name in self._tables}
            if entry is None and (for_disk or chain_bytes < self._memory.capacity_bytes):
                entry = Entry(parent, key, ids, {name: view.copy() for name, view in views.items()})
                if not entry.is_finite:
                    raise NonFiniteError("KV cache")
            chain_bytes += sum(view.nbytes for view in views.values())
            if entry is None:
                continue
            if disk and for_disk:
                disk.put(entry)
            if for_disk or not in_memory:
                self._drop_shorter(entry)
            self._memory.put(entry, expiry, depth)
        if disk:
            disk.touch(chain, pin=pin)

    def pause(self, prompt: Sequence[int], sweep: Sweep, segment: Segment, *, keep_in_memory: bool) -> None:
        """Keeps an unfinished sweep's state for one segment. It is evicted before the prefix that it continues."""
        entry = paused_entry(prompt, sweep, segment)
        if not entry.is_finite:
            raise NonFiniteError("KV cache")
        if self.disk and self.disk.saving and entry.nbytes < self.disk.limit_bytes:
            self.disk.put(entry)
            self._renew(prompt, segment.start)
            self.disk.flush()  # The entry holds views of the cache.
        elif keep_in_memory and entry.nbytes <= self._memory.capacity_bytes:
            self._memory.remove(PAUSED, entry.key)
            copies = {name: view.copy() for name, view in entry.arrays.items()}  # A view keeps its whole table.
            self._renew(prompt, segment.start)
            self._memory.put(entry._replace(arrays=copies), self._memory.expiry(len(prompt)), len(prompt))

    def resume(self, prompt: Sequence[int], cache: KVCache, stack: Stack) -> Sweep | None:
        """The sweep that was paused for this prompt, unless starting afresh from the restored prefix is less work."""
        key = key_of(PAUSED, prompt)
        entry = _get(self._tiers, PAUSED, key)
        if entry is None and self.disk:
            with closing(self._open_disk(mtp=not self._lookahead)) as other:
                entry = other.get(PAUSED, key)
        if entry is None or not is_worth_resuming(entry, cache.length, len(stack.layers)):
            return None
        self._memory.remove(PAUSED, key)
        return resumed_sweep(entry, cache, stack)

    def forget_pause(self, prompt: Sequence[int]) -> None:
        key = key_of(PAUSED, prompt)
        for tier in self._tiers:
            tier.remove(PAUSED, key)
        if self.disk:
            with closing(self._open_disk(mtp=not self._lookahead)) as other:
                if other.has(PAUSED, key):
                    other.remove(PAUSED, key)

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    @property
    def _tiers(self) -> Tiers:
        return [self._memory, self.disk] if self.disk else [self._memory]

    def _open_disk(self, *, mtp: bool) -> DiskTier:
        return DiskTier(self._root, self._scopes.find(mtp=mtp), self._settings.cache_size, self._queue_bytes)

    def _restore(self, tiers: Tiers, lookahead: int, prompt: Sequence[int], cache: KVCache, length: int) -> int:
        """Extends the `length` rows that the cache has with blocks from `tiers`, and returns the new length."""
        start = length - length % BLOCK_TOKENS
        parent = [ROOT, *(key for _, key, _ in _chain(prompt, start, lookahead))][-1]
        while entry := _best_block(tiers, parent, prompt[start : start + BLOCK_TOKENS + lookahead], lookahead):
            shared = shared_length(entry.tokens, prompt[start : start + len(entry.tokens)])
            rows = min(shared - lookahead, len(prompt) - 1 - start)
            if start + rows <= length:
                break
            self._write_rows(entry, slice(length - start, rows), cache, length)
            if shared < len(entry.tokens) and start + shared < len(prompt):
                log.info("The prompt parts from the cache at token %d of %d.", start + shared, len(prompt))
            parent, length = entry.key, start + rows
            if rows < BLOCK_TOKENS:
                break
            start = length
        return length

    def _write_rows(self, entry: Entry, rows: slice, cache: KVCache, position: int) -> None:
        """An MTP row that was never computed is all zeros, and the head attends only to the rows after such ones."""
        for name in self._tables:
            values = entry.arrays[name][rows] if name in entry.arrays else 0 * entry.arrays[self._tables[0]][rows]
            cache.restore(name, position, values)
            if name == self._mtp_table and (absent := np.flatnonzero(~values.any(axis=1))).size:
                cache.first_rows[name] = position + int(absent[-1]) + 1

    def _renew(self, prompt: Sequence[int], rows: int) -> None:
        """Marks the blocks that hold the prompt's first `rows` rows as used now."""
        chain: list[tuple[str, str]] = []
        parent = ROOT
        for start in range(0, rows, BLOCK_TOKENS):
            wanted = prompt[start : start + BLOCK_TOKENS + self._lookahead]
            is_whole = start + BLOCK_TOKENS <= rows
            key = key_of(parent, wanted) if is_whole else next(_matches(self._tiers, parent, wanted, 0), ROOT)
            if entry := self._memory.get(parent, key):
                self._memory.put(entry, self._memory.expiry(len(prompt)), len(chain))
            chain.append((parent, key))
            parent = key
        if self.disk:
            self.disk.touch(chain, pin=False)

    def _drop_shorter(self, entry: Entry) -> None:
        """Removes the earlier versions of a conversation's last block, which `entry` extends."""
        for sibling in self._memory.children(entry.parent):
            if len(sibling.tokens) < len(entry.tokens) and sibling.tokens == entry.tokens[: len(sibling.tokens)]:
                for tier in self._tiers:
                    tier.remove(sibling.parent, sibling.key)


def _chain(tokens: Sequence[int], rows: int, lookahead: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The parent, the key and the tokens of each block."""
    parent = ROOT
    for start in range(0, rows, BLOCK_TOKENS):
        ids = tuple(tokens[start : min(start + BLOCK_TOKENS, rows) + lookahead])
        key = key_of(parent, ids)
        yield parent, key, ids
        parent = key


def _get(tiers: Tiers, parent: str, key: str) -> Entry | None:
    return next(filter(None, (tier.get(parent, key) for tier in tiers)), None)


def _matches(tiers: Tiers, parent: str, wanted: Sequence[int], least: int) -> Iterator[str]:
    """The keys of the children of `parent` that share more than `least` tokens with `wanted`, the best first."""
    scored = [(shared_length(child.tokens, wanted), child.key) for tier in tiers for child in tier.children(parent)]
    return (key for shared, key in sorted(scored, reverse=True) if shared > least)


def _best_block(tiers: Tiers, parent: str, wanted: Sequence[int], lookahead: int) -> Entry | None:
    if exact := _get(tiers, parent, key_of(parent, wanted)):
        return exact
    return next(filter(None, (_get(tiers, parent, key) for key in _matches(tiers, parent, wanted, lookahead))), None)
