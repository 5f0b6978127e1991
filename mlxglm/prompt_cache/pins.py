"""Pinned prompts: listing them, and removing one without the blocks that others share.

Every block of a pinned prompt has a pin, so the pins of a scope form a tree. A prompt ends at each leaf, and at each
pin that is not empty.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from mlxglm.errors import MlxglmError, reporting
from mlxglm.prompt_cache import claims, folder
from mlxglm.prompt_cache.entry import read_entry
from mlxglm.prompt_cache.keys import BLOCK_TOKENS
from mlxglm.system.files import lock, opened

ID_DIGITS = 8


@dataclass(frozen=True)
class PinnedPrompt:
    id: str
    scope: Path
    blocks: list[Path]  # its entries, from the first
    tokens: int
    nbytes: int  # with the blocks that it shares
    pinned_at: float

    @property
    def first_tokens(self) -> tuple[int, ...]:
        return _tokens_in(self.blocks[0])


def pinned_prompts(root: Path) -> list[PinnedPrompt]:
    """The oldest first."""
    prompts = (prompt for scope in root.glob("*") for prompt in _pinned_in(scope))
    return sorted(prompts, key=lambda prompt: (prompt.pinned_at, prompt.id))


def remove_pinned(root: Path, prompt_id: str) -> tuple[PinnedPrompt, int]:
    """Unpins a prompt, and deletes its blocks that no other prompt uses. Returns it, and the bytes freed."""
    with reporting(MlxglmError, f"Cannot remove the prompt from {root}"), _locked(root, fcntl.LOCK_EX | fcntl.LOCK_NB):
        prompts = pinned_prompts(root)
        if (prompt := next((each for each in prompts if each.id == prompt_id.lower()), None)) is None:
            raise MlxglmError(f"No pinned prompt in {root} has the id {prompt_id}. `mlxglm cache list` shows them.")
        shared = {block for other in prompts if other is not prompt for block in other.blocks}
        own = {block: _size(block) for block in prompt.blocks if block not in shared}
        for block in own:  # The last pin goes last, so after a kill the prompt still has its id.
            block.with_suffix(folder.PIN_SUFFIX).unlink(missing_ok=True)
        if not own:
            os.truncate(prompt.blocks[-1].with_suffix(folder.PIN_SUFFIX), 0)
        claims.delete_unshared(list(folder.stored_files(prompt.scope)), {block.stem for block in own})
    return prompt, sum(nbytes for block, nbytes in own.items() if not block.exists())


@contextmanager
def pinning(root: Path) -> Iterator[None]:
    """Keeps `remove_pinned` away, since the prompt that is being pinned may build on any block."""
    with suppress(OSError):  # Saving fails too, and says so.
        root.parent.mkdir(0o700, parents=True, exist_ok=True)
    with _locked(root, fcntl.LOCK_SH):
        yield


@contextmanager
def _locked(root: Path, operation: int) -> Iterator[None]:
    with opened(root.parent) if os.access(root.parent, os.R_OK) else nullcontext() as descriptor:
        if descriptor is not None and not lock(descriptor, operation):
            raise MlxglmError("Another command is changing the pinned prompts, such as `cache warm`. Wait for it.")
        yield


def _pinned_in(scope: Path) -> Iterator[PinnedPrompt]:
    pins = list(scope.glob(f"*/*{folder.PIN_SUFFIX}"))
    entries = {path.stem: path.with_suffix(folder.ENTRY_SUFFIX) for path in scope.glob("*/*")} if pins else {}
    continued = {pin.parent.name for pin in pins}
    lookahead = bool(folder.read_description(scope).get("mtp"))  # Then a block also lists the token after its own.
    for pin in pins:
        with suppress(OSError):
            status = pin.stat()
            if status.st_size or pin.stem not in continued:
                blocks = [entries[pin.stem]] if pin.stem in entries else [pin.with_suffix(folder.ENTRY_SUFFIX)]
                while (parent := entries.get(blocks[-1].parent.name)) and len(blocks) < len(entries):
                    blocks.append(parent)
                tokens = (len(blocks) - 1) * BLOCK_TOKENS + len(_tokens_in(blocks[0])) - lookahead
                digest = hashlib.sha256(f"{scope.name}/{pin.stem}".encode()).hexdigest()[:ID_DIGITS]
                yield PinnedPrompt(digest, scope, blocks[::-1], tokens, sum(map(_size, blocks)), status.st_mtime)


def _tokens_in(block: Path) -> tuple[int, ...]:
    with suppress(OSError, ValueError):
        return read_entry(block, block.parents[1].name, tokens_only=True).tokens
    return ()


def _size(block: Path) -> int:
    with suppress(OSError):
        return block.stat().st_size
    return 0
