"""What the commands that run the model have in common."""

import json
import logging
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from mlxglm.cli.flags import Values
from mlxglm.errors import SettingsError
from mlxglm.settings import Settings
from mlxglm.system.signals import exit_on_stop_signals

if TYPE_CHECKING:
    from mlxglm.chat import ChatTokenizer
    from mlxglm.engine.engine import Engine

log = logging.getLogger(__name__)


class Launch(NamedTuple):
    """A model that has been found, and not yet loaded."""

    location: Path
    settings: Settings
    tokenizer: "ChatTokenizer"

    def load(self) -> "Engine":
        """A loaded engine, whose work is saved if a signal stops the command."""
        engine = self.start(wait=True)
        exit_on_stop_signals()
        return engine

    def start(self, *, wait: bool) -> "Engine":
        from mlxglm.engine.engine import Engine
        from mlxglm.hub.locate import DEMO_FOLDER

        log.info(
            "Loading %s.", "demo, a tiny test model and not GLM-5.2" if self.location == DEMO_FOLDER else self.location
        )
        return Engine(*self, wait=wait)


def find_model(model: str | None, values: Values, chat_template: Path | None = None) -> Launch:
    """Locates the model, or the default one, and opens its tokenizer. A rank above 0 runs a worker instead."""
    from mlxglm.chat import ChatTokenizer
    from mlxglm.formats.opening import read_config
    from mlxglm.hub.default_model import choose_model
    from mlxglm.hub.locate import locate

    rank, macs = place_in_ring()
    settings, location = Settings(**values, macs=macs), locate(choose_model(model))
    if rank:
        from mlxglm.loading.build import run_worker
        from mlxglm.system.awake import Awake

        Awake().set(working=True)
        run_worker(location, settings)
        raise typer.Exit
    # First, so that a wrong folder is not reported as a missing tokenizer.
    read_config(location)
    return Launch(location, settings, ChatTokenizer(location, chat_template))


def next_step(model: str | None = None) -> str:
    """How to run a checkpoint that is ready. Without `model`, it is the default one."""
    named = "" if model is None else f" {shlex.quote(model)}"
    return f"Next, run `mlxglm serve{named}` for the APIs and a chat page, or `mlxglm chat{named}`."


def place_in_ring() -> tuple[int, int]:
    """This process's rank, and the number of ranks, from the variables that `mlx.launch` sets."""
    hostfile, rank = os.environ.get("MLX_HOSTFILE"), os.environ.get("MLX_RANK")
    if not (hostfile and rank):
        return 0, 1
    with suppress(OSError, ValueError, TypeError):
        macs = len(json.loads(Path(hostfile).read_bytes().strip() or b"[[]]"))  # empty for a single host
        if 0 <= int(rank) < macs:
            return int(rank), macs
    raise SettingsError(f"MLX_HOSTFILE ({hostfile}) must be a JSON list of hosts, and MLX_RANK ({rank}) one of them.")
