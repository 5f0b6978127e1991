"""Hashes of files."""

import hashlib

from mlxglm.formats.shards import DIGEST_KEY, Shard
from mlxglm.system.files import chunks_of
from mlxglm.system.transfer import Transfer

HASHING_THREADS = 4


def digest_matches(shard: Shard, transfer: Transfer) -> bool:
    """Reads every byte of a shard that has DIGEST_KEY."""
    hasher = hashlib.sha256()
    for chunk in chunks_of(shard.path, min((t.extent.offset for t in shard.tensors.values()), default=shard.nbytes)):
        hasher.update(chunk)
        transfer.advance(len(chunk))
    return bool(hasher.hexdigest() == shard.metadata[DIGEST_KEY])
