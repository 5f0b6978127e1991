"""The errors that refuse or stop a batch."""

from mlxglm.errors import MlxglmError, RequestError


class BatchError(MlxglmError):
    """The batch cannot start or go on. Its output and its journal stay valid."""


class InputChangedError(Exception):
    """A line of the input is no longer where, or what, it was. The run then checks the input again."""


class CrashError(RequestError):
    """mlxglm fails on this one request. Its error line has the status 500."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"mlxglm failed on this request: {cause}. To try it again, delete its line of the output.")
