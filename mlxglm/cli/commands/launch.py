"""`mlxglm launch`."""

import os
import re
import shutil
import sys
import time
from typing import Annotated, Literal

import typer

from mlxglm.cli import flags
from mlxglm.errors import SettingsError
from mlxglm.server.options import ServerOptions
from mlxglm.settings import Settings
from mlxglm.system.api_key import given_key
from mlxglm.system.signals import exit_on_stop_signals

READING_SECONDS = 3  # for the advice, before an agent covers the screen
_PLAIN_KEY = re.compile(r"(?:(?![\"'{}\\])[!-~])+")


@flags.with_groups(values=flags.run_flags)
def launch(
    context: typer.Context,
    name: Annotated[Literal["claude", "codex", "opencode"], typer.Argument(metavar="AGENT", help="The agent to run.")],
    values: flags.Values,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="After --, for the agent.")] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Show the agent's command, and start nothing.")] = False,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="What to serve. Default: see `mlxglm models list`."),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The server's port.")] = ServerOptions.port,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="The server's API key. Default: $MLXGLM_API_KEY, or the one that it made."),
    ] = None,
) -> None:
    """Run a coding agent on the local model. If no server is running, one is started, and stopped afterwards."""
    from mlxglm.agents import advice, claude, codex, opencode, processes
    from mlxglm.agents import server as agent_server

    agent = {each.program: each for each in (claude.CLAUDE, codex.CODEX, opencode.OPENCODE)}[name]
    arguments = arguments or []
    if (api_key := given_key(api_key)) and not _PLAIN_KEY.fullmatch(api_key):
        raise SettingsError(
            "Not every agent can send this API key. Choose one of ASCII without spaces, quotes, braces or backslashes."
        )
    settings, words = Settings(**flags.SERVING | values), flags.given_words(context, flags.RUN_FLAGS)
    agent.check(arguments, os.environ)
    if not only_print and shutil.which(agent.program) is None:
        raise SettingsError(
            f"{agent.title} is not installed, or not on your PATH. Run `npm install -g {agent.npm_package}`."
        )
    wanted = agent_server.ServerSpec(model, port, api_key, settings, words)
    if only_print:
        server = agent_server.describe(wanted)
        advice.advise(agent, server, arguments)
        typer.echo(agent.command(server, arguments, os.environ).for_shell(" \\\n"))
        return
    exit_on_stop_signals()
    with agent_server.running(wanted) as server:
        advice.advise(agent, server, arguments)
        if sys.stderr.isatty():
            time.sleep(READING_SECONDS)
        status = processes.run_agent(agent.command(server, arguments, os.environ))
    raise typer.Exit(status)
