"""What a client is told when its request fails, and its shape in each API."""

import logging
from dataclasses import dataclass

from mlxglm.api.request import Json
from mlxglm.errors import BusyError, MlxglmError, NotFoundError, PeerError, RequestError, ShutdownError, StoreError

logger = logging.getLogger(__name__)

_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_SHARED_TYPES, 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None


def explain(error: Exception) -> Failure:
    """The status and message for an error. It logs those that are not the client's fault."""
    match error:
        case RequestError():
            return Failure(400, str(error), error.param, error.code)
        case BusyError():
            return Failure(429, str(error), code="rate_limit_exceeded")
        case NotFoundError():
            return Failure(404, str(error), error.param)
        case StoreError():  # The reply service logs each once.
            return Failure(500, str(error))
        case PeerError() | ShutdownError():
            return Failure(503, str(error))
        case MlxglmError():
            logger.error("%s", error)
            return Failure(500, str(error))
    logger.error("A request failed unexpectedly.", exc_info=error)
    return Failure(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def error_body(path: str, failure: Failure) -> Json:
    return anthropic_error(failure) if path.startswith("/v1/messages") else openai_error(failure)


def openai_error(failure: Failure) -> Json:
    kind = _SHARED_TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}


def anthropic_error(failure: Failure) -> Json:
    kind = _ANTHROPIC_TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}
