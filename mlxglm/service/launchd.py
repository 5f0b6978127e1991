"""The agent's property list, and the `launchctl` commands for it. See launchd.plist(5) and launchctl(1).

Only exit statuses are read, since launchctl(1) says that what `print` prints is no interface.
"""

import logging
import os
import plistlib
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from xml.parsers.expat import ExpatError

from mlxglm.errors import ServiceError, reporting
from mlxglm.system.files import staged
from mlxglm.system.signals import EXIT_SECONDS

log = logging.getLogger(__name__)

LABEL = "mlxglm.serve"
STOP_SECONDS = EXIT_SECONDS + 10
BOOTSTRAP_TRIES, POLL_SECONDS = 30, 0.5
_NOT_YET = (5, 37)  # For some seconds after a job has gone, its label may still be taken.
_NO_LOGIN = (112, 125)  # The user has no GUI domain, as over SSH to a Mac at its login window.


def plist_path() -> Path:
    return Path.home() / "Library/LaunchAgents" / f"{LABEL}.plist"


def require_launchd() -> str:
    """The path of `launchctl`."""
    if (program := shutil.which("launchctl") or shutil.which("/bin/launchctl")) is None:
        raise ServiceError(
            "`mlxglm service` needs macOS, since it uses launchd. Here, run `mlxglm serve` under your own service "
            "manager, such as systemd."
        )
    if os.getuid() == 0 and "SUDO_USER" in os.environ:
        raise ServiceError("The service belongs to your own login. Run the command again without sudo.")
    return program


def render_plist(command: Sequence[str], environment: Mapping[str, str]) -> bytes:
    job = {
        "Label": LABEL,
        "ProgramArguments": list(command),
        "EnvironmentVariables": dict(environment),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},  # for the supervisor, which restarts the server itself
        "ThrottleInterval": 30,
        "ExitTimeOut": STOP_SECONDS,
        "ProcessType": "Interactive",  # Without it, macOS throttles the job's CPU and I/O.
        "LegacyTimers": True,  # Coalescing would stretch the engine's sleeps of under a millisecond.
        # There is no StandardErrorPath, since launchd lets that file grow without limit.
    }
    try:
        return plistlib.dumps(job)
    except ValueError:
        raise ServiceError(
            "A flag, a path or a variable has a control character or is not UTF-8, which launchd cannot store. "
            "Change it."
        ) from None


def write_plist(data: bytes) -> None:
    path = plist_path()
    with reporting(ServiceError, f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as temporary:
            temporary.write_bytes(data)
            temporary.chmod(0o644)


def installed_command() -> list[str]:
    """Empty if the property list is missing or damaged."""
    with suppress(OSError, ValueError, ExpatError, LookupError, TypeError):
        return [str(word) for word in plistlib.loads(plist_path().read_bytes())["ProgramArguments"]]
    return []


def is_bootstrapped() -> bool:
    return _launchctl("print", _target()).returncode == 0


def bootstrap() -> bool:
    """Starts the job. Returns False if it has to wait for the next login."""
    _launchctl("enable", _target())  # `bootstrap` refuses a label that was ever disabled.
    for _ in range(BOOTSTRAP_TRIES):
        if (result := _launchctl("bootstrap", _domain(), str(plist_path()))).returncode not in _NOT_YET:
            break
        time.sleep(POLL_SECONDS)
    if result.returncode and result.returncode not in _NO_LOGIN:
        raise ServiceError(
            f"launchd did not take {plist_path()} ({_first_line(result)}). See that System Settings > General > "
            "Login Items allows it in the background, and install again."
        )
    return result.returncode == 0


def bootout() -> None:
    """Stops the job, and returns when it has gone, which `launchctl bootout` does not wait for."""
    if not is_bootstrapped():
        return
    log.info("Stopping the service, which first saves an unfinished prefill.")
    result, deadline = _launchctl("bootout", _target()), time.monotonic() + STOP_SECONDS
    while is_bootstrapped():
        if time.monotonic() >= deadline:
            raise ServiceError(f"launchd has not stopped the service ({_first_line(result)}). Log out and in again.")
        time.sleep(POLL_SECONDS)


def restart_command() -> str:
    return f"launchctl kickstart -k {_target()}"


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _target() -> str:
    return f"{_domain()}/{LABEL}"


def _first_line(result: "subprocess.CompletedProcess[str]") -> str:
    return result.stderr.strip().partition("\n")[0] or f"status {result.returncode}"


def _launchctl(*arguments: str) -> "subprocess.CompletedProcess[str]":
    command = [require_launchd(), *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=STOP_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ServiceError(f"`launchctl {arguments[0]}` failed: {error}. Try again.") from None
