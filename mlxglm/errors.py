"""The errors that a user can cause. Each message names the cause and the cure."""

from collections.abc import Iterator
from contextlib import contextmanager


class MlxglmError(Exception):
    """Base of them all. The command line prints one as a single message. `param` names a request's field at fault."""

    def __init__(self, message: str = "", param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class CheckpointError(MlxglmError):
    """The model's files are missing, damaged or of a kind that cannot run."""


class DownloadError(MlxglmError):
    """The Hub did not give what was asked for, or the disk has no room for it."""


class SettingsError(MlxglmError, ValueError):
    """A flag or keyword is wrong, or the settings do not fit in memory."""


class RequestError(MlxglmError, ValueError):
    """A request cannot be served as it is written."""


class BusyError(MlxglmError):
    """The queue of waiting requests is full."""


class PoolFullError(MlxglmError, MemoryError):
    """The KV caches that are alive leave no room in the memory budget for more tokens."""


class ShutdownError(MlxglmError):
    """The engine is stopping, or cannot go on with the request for now."""


class EngineError(MlxglmError):
    """The engine has crashed. One of the requests that it had may be the cause."""


class StoreError(MlxglmError):
    """Stored replies or conversations cannot be read or written."""


class DamageError(StoreError):
    """The database, or a row of it, cannot be understood. Other rows may still be read and written."""


class ServiceError(MlxglmError):
    """The launchd service cannot be installed or removed."""


class NotFoundError(MlxglmError):
    """Nothing is stored under that id."""


class ReadError(MlxglmError):
    """Weights could not be read while a request was running."""


class StallError(ReadError):
    """A drive has stopped answering. The thread that waits for it may never end."""


class FileChangedError(ReadError):
    """A file of the checkpoint is no longer the one that was loaded."""

    def __init__(self, path: str, was_read: bool = True) -> None:
        super().__init__(f"{path} changed after the model was loaded. Start the program again.")
        self.was_read = was_read  # since the last check, so that what was computed meanwhile may be wrong


class NonFiniteError(CheckpointError):
    """The model computed NaN or infinity."""

    def __init__(self, what: str = "output") -> None:
        super().__init__(
            f"The model's {what} is not finite, which means that its weights are damaged. "
            "Run `mlxglm verify MODEL --hashes` to find the file."
        )


class PeerError(MlxglmError):
    """Another Mac died, fell silent or holds another checkpoint. The process cannot go on."""


@contextmanager
def reporting(kind: type[MlxglmError], failure: str, cure: str = "Put that right, and try again.") -> Iterator[None]:
    """Turns an OSError into that kind of error, with the system's reason between the failure and the cure."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}. {cure}") from None
