"""Finds, restores and saves prefixes, as chains of blocks, and prefills that stopped between layers."""

import logging
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from mlxglm.loading.build import Loaded
from mlxglm.model.cache import KVCache
from mlxglm.model.sweep import Stack, Sweep
from mlxglm.model.tiling import Segment
from mlxglm.ops.host import to_host
from mlxglm.prompt_cache.disk import DiskTier
from mlxglm.prompt_cache.entry import Entry
from mlxglm.prompt_cache.folder import cache_root
from mlxglm.prompt_cache.keys import BLOCK_TOKENS, PAUSED, ROOT, key_of, shared_length
from mlxglm.prompt_cache.memory import MemoryTier
from mlxglm.settings import Settings

log = logging.getLogger(__name__)


class PromptCache:
    """A block holds the rows of up to BLOCK_TOKENS tokens, and any leading part of it can be used.

    An MTP row also depends on the token after its own, so with MTP a block lists one token more than it has rows.
    """

    def __init__(self, loaded: Loaded, settings: Settings) -> None:
        self._model, allowance = loaded.model, loaded.plan.items["prefix_cache"]
        self._lookahead = 1 if self._model.mtp else 0
        self._tables = self._model.stack.cache_tables(self._model.config.layers + self._lookahead)
        self.disk: DiskTier | None = None
        if settings.prompt_cache == "disk":
            scope = {
                "checkpoint": loaded.checkpoint.identity(),
                "backend": self._model.ops.name,
                "kv_dtype": settings.kv_dtype,
                "attention": "sparse" if loaded.plan.sparse_attention else "dense",
                "mtp": loaded.plan.mtp,
            }
            root, model = cache_root(settings.cache_dir), loaded.checkpoint.folder.absolute()
            self.disk = DiskTier(root, scope, model, settings.cache_size, allowance // 4)
            allowance -= allowance // 4
        self._memory = MemoryTier(allowance)

    @property
    def saves_to_disk(self) -> bool:
        return self.disk is not None and self.disk.saving

    def restore(self, prompt: Sequence[int], cache: KVCache) -> int:
        """Writes the longest known prefix into an empty cache, and returns its length. The last token never counts."""
        parent, start = ROOT, 0
        while entry := self._best_block(parent, prompt[start : start + BLOCK_TOKENS + self._lookahead]):
            shared = shared_length(entry.tokens, prompt[start : start + len(entry.tokens)])
            rows = min(shared - self._lookahead, len(prompt) - 1 - start)
            for name in self._tables:
                cache.restore(name, start, entry.arrays[name][:rows])
            if shared < len(entry.tokens) and start + shared < len(prompt):
                log.info("The prompt parts from the cache at token %d of %d.", start + shared, len(prompt))
            parent, start = entry.key, start + rows
            if rows < BLOCK_TOKENS:
                break
        return start

    def save(self, tokens: Sequence[int], cache: KVCache, rows: int, *, pin: bool = False) -> None:
        """Keeps the cache's first `rows` rows, MTP's included. `tokens` has at least one more."""
        chain, kept_bytes, expiry = [], 0, self._memory.expiry(rows)
        for depth, (parent, key, ids) in enumerate(self._chain(tokens, rows)):
            chain.append((parent, key))
            start, end = depth * BLOCK_TOKENS, min((depth + 1) * BLOCK_TOKENS, rows)
            entry = self._memory.get(parent, key)
            for_disk = self.disk and self.disk.saving and not self.disk.has(parent, key)
            if entry is None and (for_disk or kept_bytes < self._memory.capacity_bytes):
                entry = Entry(parent, key, ids, {name: cache.view(name, start, end).copy() for name in self._tables})
            if entry is None:
                continue
            if self.disk and for_disk:
                self.disk.put(entry)
            if for_disk or not self._memory.get(parent, key):
                self._drop_shorter(entry)
            self._memory.put(entry, expiry, depth)
            kept_bytes += entry.nbytes
        if self.disk:
            self.disk.touch(chain, pin=pin)

    def pause(self, prompt: Sequence[int], sweep: Sweep, segment: Segment, *, keep_in_memory: bool) -> None:
        """Keep an unfinished sweep's state for one segment. The disk gets views of it, so this waits for the write."""
        end = segment.start + segment.count
        tables = self._model.stack.cache_tables(sweep.layers_done)
        arrays = {name: segment.cache.view(name, segment.start, end) for name in tables}
        arrays["x"] = to_host(sweep.rows_of(segment))
        arrays["place"] = np.array([segment.start, end, sweep.layers_done], np.int32)
        if segment.selections:
            arrays["selections"] = to_host(segment.joined_selections())
        entry = Entry(PAUSED, key_of(PAUSED, prompt), tuple(prompt), arrays)
        if self.disk and self.disk.saving:
            self.disk.put(entry)
            self.disk.touch([], pin=False)
            self.disk.flush()
        if keep_in_memory and not (self.disk and self.disk.saving) and entry.nbytes <= self._memory.capacity_bytes:
            self._memory.remove(PAUSED, entry.key)
            arrays.update({name: view.copy() for name, view in arrays.items()})  # A view keeps its whole table.
            self._memory.put(entry, self._memory.expiry(len(prompt)), 0)

    def resume(self, prompt: Sequence[int], cache: KVCache, stack: Stack) -> Sweep | None:
        """The sweep that was paused for this prompt, unless starting afresh from the restored prefix is less work."""
        key = key_of(PAUSED, prompt)
        entry = self._memory.get(PAUSED, key) or (self.disk.get(PAUSED, key) if self.disk else None)
        if entry is None:
            return None
        arrays, layers = entry.arrays, self._model.config.layers
        start, end, layers_done = arrays["place"].tolist()
        if start > cache.length or (end - start) * (layers - layers_done) > (end - cache.length) * layers:
            return None
        self._memory.remove(PAUSED, key)
        for name in self._model.stack.cache_tables(layers_done):
            cache.restore(name, start, arrays.pop(name))
        segment = Segment(cache, start, end - start)
        sweep = Sweep(stack, [segment], mx.array(arrays["x"]), layers_done)
        if "selections" in arrays:
            sweep.deal_selections(segment, mx.array(arrays["selections"]))
        log.info("Resuming a prefill of %d tokens at layer %d of %d.", end - start, layers_done, layers)
        return sweep

    def forget_pause(self, prompt: Sequence[int]) -> None:
        key = key_of(PAUSED, prompt)
        self._memory.remove(PAUSED, key)
        if self.disk:
            self.disk.remove(PAUSED, key)

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def _chain(self, tokens: Sequence[int], rows: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        parent = ROOT
        for start in range(0, rows, BLOCK_TOKENS):
            ids = tuple(tokens[start : min(start + BLOCK_TOKENS, rows) + self._lookahead])
            key = key_of(parent, ids)
            yield parent, key, ids
            parent = key

    def _best_block(self, parent: str, wanted: Sequence[int]) -> Entry | None:
        """The child of `parent` that shares most with `wanted`."""
        if exact := self._get(parent, key_of(parent, wanted)):
            return exact
        siblings = [*self._memory.children(parent), *(self.disk.children(parent) if self.disk else [])]
        scored = [(shared_length(sibling.tokens, wanted), sibling.key) for sibling in siblings]
        found = (self._get(parent, key) for shared, key in sorted(scored, reverse=True) if shared > self._lookahead)
        return next(filter(None, found), None)

    def _get(self, parent: str, key: str) -> Entry | None:
        return self._memory.get(parent, key) or (self.disk.get(parent, key) if self.disk else None)

    def _drop_shorter(self, entry: Entry) -> None:
        """A conversation's last block grows, and then its earlier versions add nothing."""
        for sibling in self._memory.children(entry.parent):
            if len(sibling.tokens) < len(entry.tokens) and sibling.tokens == entry.tokens[: len(sibling.tokens)]:
                self._memory.remove(sibling.parent, sibling.key)
                if self.disk:
                    self.disk.remove(sibling.parent, sibling.key)
