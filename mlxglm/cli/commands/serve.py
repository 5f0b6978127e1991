"""`mlxglm serve`."""

import math
from contextlib import suppress
from functools import partial
from typing import Annotated, NamedTuple

import typer

from mlxglm.cli import flags
from mlxglm.cli.startup import Launch, find_model
from mlxglm.errors import SettingsError
from mlxglm.server.options import ServerOptions
from mlxglm.settings import SERVER_UNLOAD_MINUTES, Settings
from mlxglm.system.api_key import given_key


class Prepared(NamedTuple):
    launch: Launch
    options: ServerOptions


@flags.with_groups(defaults=flags.request_flags, values=flags.run_flags)
def prepare(
    defaults: flags.Values,
    values: flags.Values,
    model: flags.OptionalModel = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = ServerOptions.host,
    port: Annotated[int, typer.Option(metavar="N", help="0 takes any free port.")] = ServerOptions.port,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="A secret that clients must send. Default: $MLXGLM_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="A web origin that may call the server. Repeatable.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(metavar="N", help="Requests that may wait; more get a 429.")
    ] = Settings.max_queue,
    unload_after: Annotated[
        str, typer.Option(metavar="MINUTES|off", help="Free the model's memory after this long without a request.")
    ] = str(SERVER_UNLOAD_MINUTES),
    chat_template: flags.ChatTemplate = None,
    data_dir: flags.DataDir = None,
) -> Prepared:
    """Checks the flags of `serve`, and finds the model."""
    from mlxglm.hub.default_model import choose_model
    from mlxglm.hub.locate import name_of
    from mlxglm.system.folders import data_folder

    model = choose_model(model)
    options = ServerOptions(
        model_name=name_of(model),
        host=host,
        port=port,
        api_key=given_key(api_key),
        allowed_origins=tuple(allow_origin or ()),
        data_folder=data_folder(data_dir) if values["prompt_cache"] == "disk" else None,
        **defaults,
    )
    values |= {"max_queue": max_queue, "unload_after": _parse_idle_time(unload_after)}
    return Prepared(find_model(model, flags.SERVING | values, chat_template), options)


@flags.with_groups(prepared=prepare)
def serve(prepared: Prepared) -> None:
    """Serve the OpenAI and Anthropic APIs, and a chat page. Sampling flags set the defaults for requests."""
    from mlxglm.server import run

    launch, options = prepared
    run.serve(partial(launch.start, wait=False), options)


def _parse_idle_time(minutes: str) -> float | None:
    """In seconds. It refuses 0, which means "never" to some programs and "at once" to others."""
    if minutes.strip().lower() == "off":
        return None
    with suppress(ValueError):
        if 0 < float(minutes) < math.inf:
            return 60 * float(minutes)
    raise SettingsError(f"--unload-after must be a number of minutes above 0, or off, not {minutes!r}.")
