"""Showing progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain

from rich import progress as bars
from rich.console import Console

from mlxglm.chat import Reply
from mlxglm.engine.follower import follow
from mlxglm.engine.outputs import Progress
from mlxglm.engine.reply import Delta
from mlxglm.engine.sequence import Sequence
from mlxglm.sizes import format_duration, format_size
from mlxglm.system.transfer import ShowProgress

log = logging.getLogger(__name__)

LINE_SECONDS = 30  # between lines. The first comes after a third of that.


@contextmanager
def progress_bar(*extra: bars.ProgressColumn) -> Iterator[Callable[[str, float, float], None]]:
    """Gives a function that shows a text, the work done and the work in all. Only a terminal gets `extra`."""
    console, text_column = Console(stderr=True), bars.TextColumn("{task.description}", markup=False)
    bar = bars.Progress(bars.BarColumn(), text_column, *extra, console=console, transient=True, redirect_stdout=False)
    task, next_line = bar.add_task("", total=None), time.monotonic() + LINE_SECONDS / 3

    def show(text: str, done: float, total: float) -> None:
        nonlocal next_line
        if console.is_terminal:
            if total != bar.tasks[0].total:  # It is other work, with a speed of its own.
                bar.reset(task, total=total, completed=int(done))
            bar.update(task, description=text, completed=done)
            bar.live.start()
        elif time.monotonic() >= next_line:
            next_line = time.monotonic() + LINE_SECONDS
            log.info("%s", text)

    try:
        yield show
    finally:
        with suppress(OSError):  # The terminal may have been closed.
            bar.live.stop()


@contextmanager
def byte_progress() -> Iterator[ShowProgress]:
    with progress_bar(bars.TransferSpeedColumn(), bars.TimeRemainingColumn()) as show:
        yield lambda label, done, total: show(
            f"{label}: {format_size(done, decimal=True)} of {format_size(total, decimal=True)}", done, total
        )


@contextmanager
def fraction_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Takes the share that is done, and works out the time left. Its clock starts at the first call."""
    began = None

    def update(fraction: float) -> None:
        nonlocal began
        began = began or time.monotonic()
        seconds_left = (time.monotonic() - began) * (1 - fraction) / fraction if fraction else None
        show(_describe(label, fraction, seconds_left), fraction, 1)

    with progress_bar() as show:
        yield update


@contextmanager
def prefill_progress() -> Iterator[Callable[[Progress], None]]:
    with progress_bar() as show:
        yield lambda now: show(_describe("Reading the prompt", now.fraction, now.seconds_left), now.fraction, 1)


@contextmanager
def show_progress(sequence: Sequence) -> Iterator[Iterator[Reply]]:
    """Shows the prefill's progress, and then gives the reply's parts as they come. Leaving cancels the sequence."""
    with closing(follow(sequence)) as updates:
        with prefill_progress() as show:
            while isinstance(first := next(updates), Progress):
                show(first)
        yield (update.reply for update in chain([first], updates) if isinstance(update, Delta))


def wait_for(sequence: Sequence) -> None:
    """Shows the prefill's progress, and returns when the sequence has finished."""
    with show_progress(sequence) as parts:
        deque(parts, maxlen=0)


def _describe(label: str, fraction: float, seconds_left: float | None) -> str:
    return f"{label}: {fraction:.0%}" + ("" if seconds_left is None else f", {format_duration(seconds_left)} left")
