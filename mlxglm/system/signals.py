"""Ending in good order on SIGTERM and SIGHUP, so that a prefill is saved."""

import signal
from types import FrameType

EXIT_SECONDS = 120  # for a layer to end and be saved


def stop_signals() -> list[signal.Signals]:
    """SIGTERM and SIGHUP, less any that is being ignored, as SIGHUP is under `nohup`."""
    return [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]


def set_exit_deadline() -> None:
    """Has the system end the process after EXIT_SECONDS, whatever it is stuck in."""
    signal.alarm(EXIT_SECONDS)


def exit_on_stop_signals() -> None:
    """Makes the first raise SystemExit. Later ones are ignored: a closed terminal sends SIGHUP twice."""

    def leave(number: int, frame: FrameType | None) -> None:
        for each in stop_signals():
            signal.signal(each, signal.SIG_IGN)
        set_exit_deadline()
        raise SystemExit(128 + number)

    for number in stop_signals():
        signal.signal(number, leave)
