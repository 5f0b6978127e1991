"""The server that `launch` gives an agent: the one that is running, or one that it starts."""

import logging
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import typer
from rich.console import Console

from mlxglm.agents.agent import HOST, KEY_VARIABLE, Endpoint
from mlxglm.agents.probe import NotReady, probe
from mlxglm.agents.processes import ServerProcess
from mlxglm.errors import SettingsError
from mlxglm.formats.opening import open_checkpoint
from mlxglm.hub.default_model import choose_model
from mlxglm.hub.locate import locate, name_of
from mlxglm.plan.footprint import measure_footprint
from mlxglm.plan.forecast import forecast_first_token
from mlxglm.plan.machine import this_machine
from mlxglm.plan.memory import plan_memory
from mlxglm.settings import Settings
from mlxglm.system.folders import log_folder

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
SILENCE_SECONDS = 60  # A server binds its port first, and answers once it has planned its memory.


class ServerSpec(NamedTuple):
    """The server that the command line asks for."""

    model: str | None
    port: int
    api_key: str | None
    settings: Settings
    flags: list[str]  # those that the user gave for them


@contextmanager
def running(wanted: ServerSpec) -> Iterator[Endpoint]:
    """A server that is ready. One that had to be started is stopped on leaving."""
    if found := _find(wanted):
        yield found
        return
    arguments = _serve_arguments(wanted, choose_model(wanted.model))
    log_path = log_folder() / f"serve-{wanted.port}.log"
    server = ServerProcess(arguments, wanted.api_key, log_path)
    try:
        log.info("Starting a server, which stops when the agent does. Its log is %s", log_path)
        yield _wait_until_loaded(server, wanted)
        if server.has_ended:
            log.warning("The server ended before the agent did. See %s", log_path)
    finally:
        server.stop()


def describe(wanted: ServerSpec) -> Endpoint:
    """The running server, or else the one that `running` would start, from its memory plan."""
    if found := _find(wanted):
        return found
    model = choose_model(wanted.model)
    plan = plan_memory(measure_footprint(open_checkpoint(locate(model))), this_machine(), wanted.settings).require_fit()
    # The default context depends on the memory that is free, so it is written out.
    pinned = [] if wanted.settings.context_length else [f"--context-length={plan.context_length}"]
    log.info(
        "No server is running. These settings are for the one that this starts%s:\n  mlxglm %s",
        f", with the key in {KEY_VARIABLE}" if wanted.api_key else "",
        shlex.join(_serve_arguments(wanted._replace(flags=wanted.flags + pinned), model)),
    )
    url = f"http://{HOST}:{wanted.port}"
    return Endpoint(url, wanted.api_key, name_of(model), plan.context_length, forecast_first_token(plan))


def _serve_arguments(wanted: ServerSpec, model: str) -> list[str]:
    return ["serve", model, f"--port={wanted.port}", "--keep-reasoning", *wanted.flags]


def _find(wanted: ServerSpec) -> Endpoint | None:
    """The server on the port, once it has loaded, or None if the port is free."""
    state = probe(wanted.port, wanted.api_key)
    if isinstance(state, NotReady):
        log.info("Waiting for the server on port %d.", wanted.port)
        deadline = time.monotonic() + SILENCE_SECONDS
        with _waiting() as pause:
            while isinstance(state := probe(wanted.port, wanted.api_key), NotReady):
                if state is NotReady.LOADING:
                    deadline = time.monotonic() + SILENCE_SECONDS
                elif time.monotonic() >= deadline:
                    raise SettingsError(
                        f"The program on port {wanted.port} does not answer. Stop it, or choose another with --port."
                    )
                pause()
    if state:
        log.info("Using the running server: %s at %s", state.model, state.url)
        other_model = wanted.model is not None and name_of(wanted.model) != state.model
        if unused := [f"--model={wanted.model}"] * other_model + wanted.flags:
            log.warning("A running server is not changed by %s. Stop it first, or leave that out.", shlex.join(unused))
    return state


def _wait_until_loaded(server: ServerProcess, wanted: ServerSpec) -> Endpoint:
    """Shows the server's log meanwhile. If the server ends, that log has said why."""
    with _waiting() as pause:
        while True:
            has_ended, state = server.has_ended, probe(wanted.port, wanted.api_key)
            lines = server.read_log().splitlines(True)
            sys.stderr.writelines(line for line in lines if not line.startswith(("GET /", "Owner's link")))
            if has_ended:
                log.error("The server did not start, for the reason above or for lack of memory.")
                raise typer.Exit(1)
            if isinstance(state, Endpoint):
                return state
            pause()


@contextmanager
def _waiting() -> Iterator[Callable[[], None]]:
    """Gives a function that pauses between polls. A terminal shows the time so far."""
    began = time.monotonic()
    with Console(stderr=True, highlight=False).status("Loading the model") as status:

        def pause() -> None:
            status.update(f"Loading the model: {time.monotonic() - began:.0f} s")
            time.sleep(POLL_SECONDS)

        yield pause
