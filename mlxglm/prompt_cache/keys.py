"""How prompts are cut into blocks, and how a block is named."""

import hashlib
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

BLOCK_TOKENS = 64
ROOT = "root"  # the parent of every first block
PAUSED = "paused"  # the parent of every unfinished prefill


def key_of(parent: str, tokens: Sequence[int]) -> str:
    """The chained hash of a block: it covers these tokens and, through `parent`, all before them."""
    return hashlib.sha256(parent.encode() + np.array(tokens, "<i4").tobytes()).hexdigest()[:32]


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
