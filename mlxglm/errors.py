"""The errors that a user can cause. Each message names the cause and the cure."""


class MlxglmError(Exception):
    """Base of them all. The command line prints one as a single message, without a traceback."""


class CheckpointError(MlxglmError):
    """The model's files are missing, damaged or of a kind that cannot run."""


class DownloadError(MlxglmError):
    """The Hub did not give what was asked for, or the disk has no room for it."""


class SettingsError(MlxglmError, ValueError):
    """A flag or keyword is wrong, or the settings do not fit in memory."""


class RequestError(MlxglmError, ValueError):
    """A request cannot be served as it is written. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class BusyError(MlxglmError):
    """The queue of waiting requests is full."""


class ShutdownError(MlxglmError):
    """The engine is stopping, and cannot finish the request."""


class ReadError(MlxglmError):
    """Weights could not be read while a request was running."""


class PeerError(MlxglmError):
    """Another Mac died, fell silent or holds another checkpoint. The process cannot go on."""
