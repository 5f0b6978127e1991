"""The two child processes of `launch`: the server, and the agent."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mlxglm.agents.agent import KEY_VARIABLE, Command
from mlxglm.errors import SettingsError, reporting
from mlxglm.system.signals import stop_signals

log = logging.getLogger(__name__)


class ServerProcess:
    """A server in a session of its own, so that the terminal's Ctrl-C does not reach it, which logs to a file.

    It ends when its stdin closes, which stops it however this process ends, even by SIGKILL.
    """

    def __init__(self, arguments: Sequence[str], api_key: str | None, log_path: Path) -> None:
        with reporting(SettingsError, f"Cannot write the server's log to {log_path}"):
            log_path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._log = log_path.open("w+", errors="replace")
        # It imports from where this process does. Without -P it would also import from the user's project.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path)} | ({KEY_VARIABLE: api_key} if api_key else {})
        with log_path.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mlxglm.cli.tethered", *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | variables,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def read_log(self) -> str:
        """What the server has logged since the last call."""
        return self._log.read()

    def stop(self) -> None:
        """Returns when the server has saved its prompt cache and ended."""
        self._log.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=2)
        if not self.has_ended:
            log.info("Stopping the server, which saves its prompt cache first.")
            self._process.wait()


def run_agent(command: Command) -> int:
    """Runs the agent on this terminal, and returns its exit status as a shell would give it."""
    with reporting(SettingsError, f"Cannot run {command.arguments[0]}", "Install it again."):
        agent = subprocess.Popen(command.arguments, env=command.environment(os.environ))
    # SIGTERM and SIGHUP are passed on. The agent gets the keyboard's signals from the terminal.
    before = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGQUIT)}
    before |= {number: signal.signal(number, lambda sent, _: agent.send_signal(sent)) for number in stop_signals()}
    try:
        status = agent.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
