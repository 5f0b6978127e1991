"""Opening files so that their bytes bypass the page cache, which would hold a second copy of every expert."""

import errno
import fcntl
import os
import sys


def open_uncached(path: str, flags: int = os.O_RDONLY) -> tuple[int, str]:
    """A descriptor and the name of its mode. Transfers must be whole pages, at page-aligned addresses."""
    if sys.platform == "darwin":
        descriptor = os.open(path, flags)
        try:
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        except OSError:
            return descriptor, "buffered"
        return descriptor, "F_NOCACHE"
    try:
        return os.open(path, flags | os.O_DIRECT), "O_DIRECT"
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return os.open(path, flags), "buffered"  # This file system has no direct reads.
