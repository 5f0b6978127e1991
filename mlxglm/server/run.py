"""Starting and stopping the server."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mlxglm.engine.engine import Engine
from mlxglm.errors import SettingsError, ShutdownError
from mlxglm.server.app import Server
from mlxglm.server.guard import is_loopback
from mlxglm.server.options import ServerOptions
from mlxglm.server.owner import kept_secret, print_link, url_of
from mlxglm.system.api_key import kept_key, key_path
from mlxglm.system.signals import on_first_signal, stop_signals

logger = logging.getLogger(__name__)

_http_logger = logger.getChild("http")

GRACE_SECONDS = 5.0
_POLL_SECONDS, _LOAD_POLL_SECONDS = 0.1, 0.02


def serve(load: Callable[[], Engine], options: ServerOptions) -> None:
    """Serves until a signal, or until the engine fails for good, which is then raised. Main thread only.

    The port is bound first, so that a port in use does not cost a load. `load` may return an engine that is still
    loading, whose queue then holds the requests.
    """
    with listen(options) as listener:
        if options.api_key is None and ("*" in options.allowed_origins or not is_loopback(listener.getsockname()[0])):
            options = replace(options, api_key=kept_key(create=True))
            print(f"Others can reach this server, so it needs the API key kept in {key_path()}", file=sys.stderr)
            print(f"API key: {options.api_key}", file=sys.stderr, flush=True)
        if options.data_folder:
            options = replace(options, owner_secret=kept_secret(options.data_folder, options.owner_secret))
        asyncio.run(_serve_until_signal(load(), options, listener))


def listen(options: ServerOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=128)
    except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "unknown host"
        raise SettingsError(
            f"Cannot listen on {options.host} port {options.port}: {cause}. Choose another with --port or --host."
        ) from None


async def _serve_until_signal(engine: Engine, options: ServerOptions, listener: socket.socket) -> None:
    signals: list[int] = []
    on_first_signal((signal.SIGINT, *stop_signals()), signals.append)

    async with serving(engine, options, listener) as server:
        host, port = listener.getsockname()[:2]
        while not (engine.has_loaded or signals or engine.failure):
            await asyncio.sleep(_LOAD_POLL_SECONDS)
        if engine.has_loaded:
            with suppress(OSError):  # A full or closed log must not stop the server.
                print(f"Serving {options.model_name} at {url_of(host, port)}", file=sys.stderr, flush=True)
                print_link(host, port, options.owner_secret)
        while not signals and engine.failure is None:
            await asyncio.sleep(_POLL_SECONDS)

        server.refuse_new(_reason_to_stop(engine))
        if engine.sequences() and engine.is_loaded and engine.failure is None:
            logger.info("Stopping within %.0f s. Press Ctrl-C again to stop at once.", GRACE_SECONDS)
            for _ in range(round(GRACE_SECONDS / _POLL_SECONDS)):
                if engine.sequences():
                    await asyncio.sleep(_POLL_SECONDS)
    if engine.failure is not None:
        raise engine.failure


@asynccontextmanager
async def serving(engine: Engine, options: ServerOptions, listener: socket.socket) -> AsyncIterator[Server]:
    """Runs the server inside the block. Leaving ends the running requests with a reason, and closes the engine."""
    try:
        server = Server(engine, options, loopback=is_loopback(listener.getsockname()[0]))
        _http_logger.addFilter(_is_our_fault)
        runner = web.AppRunner(
            server.app, handler_cancellation=True, access_log=None, logger=_http_logger, shutdown_timeout=0.5
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield server
        finally:
            server.refuse_new(_reason_to_stop(engine))
            for sequence in engine.sequences():
                sequence.cancel(_reason_to_stop(engine))
            await runner.cleanup()
    finally:
        await asyncio.to_thread(engine.close)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's tracebacks for malformed requests, which the client is told about."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _reason_to_stop(engine: Engine) -> ShutdownError:
    return ShutdownError(str(engine.failure or "The server is shutting down. Try again once it is back."))
