"""Calls a function in a child process, which is killed when it takes too much processor time or memory.

A thread cannot be stopped, and one that is stuck in C holds the lock that the model's thread needs. The timer counts
only the processor's time, so neither a busy machine nor a sleeping one runs it down.
"""

import importlib.util
import json
import os
import resource
import selectors
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from mlxglm.sizes import format_size

POLL_SECONDS = 0.01  # between looks at the child's memory, since macOS does not enforce RLIMIT_AS
KEPT_BYTES = 16 << 20  # A child that has handled more in one call is not kept, so that it gives its memory back.


class ChildError(Exception):
    """The child gave no answer. The message says why, in words that follow "It". `status` is -SIGPROF for time."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class Child:
    """Thread-safe and blocking. Each call has a process to itself, and one process is kept for the next call."""

    def __init__(self, program: Path, function: str) -> None:
        """The function, which that Python file defines, takes one value of JSON and returns another."""
        self._command = [sys.executable, "-P", "-m", __name__, str(program), function]
        self._idle: list[subprocess.Popen[bytes]] = []
        self._is_closed = False

    def call(self, argument: bytes, cpu_seconds: float, max_bytes: int | None = None) -> bytes:
        """Takes and returns one line of JSON. Raises ChildError, also if the child outgrows `max_bytes`."""
        process = self._take_idle()
        if process is None or process.poll() is not None:  # It has died, or belongs to the process that forked this.
            _stop(process)
            process = self._start()
        with ExitStack() as unless_kept:
            unless_kept.callback(_stop, process)  # Its answer must not reach the next caller.
            answer = _ask(process, argument, cpu_seconds, max_bytes)
            if len(argument) + len(answer) <= KEPT_BYTES:
                self._idle.append(process)
                unless_kept.pop_all()
        if self._is_closed or len(self._idle) > 1:
            _stop(self._take_idle())
        return answer

    def close(self) -> None:
        self._is_closed = True
        while process := self._take_idle():
            _stop(process)

    def _take_idle(self) -> "subprocess.Popen[bytes] | None":
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _start(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the parent. The child ends with its input.
        )


def _ask(process: "subprocess.Popen[bytes]", argument: bytes, cpu_seconds: float, max_bytes: int | None) -> bytes:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError, psutil.NoSuchProcess), selectors.DefaultSelector() as answers:
        process.stdin.write(b"%f\n%b\n" % (max(cpu_seconds, 1e-6), argument))
        process.stdin.flush()
        answers.register(process.stdout, selectors.EVENT_READ)
        while max_bytes and not answers.select(POLL_SECONDS):
            if psutil.Process(process.pid).memory_info().rss > max_bytes:
                raise ChildError(f"takes more than {format_size(max_bytes)} of memory")
        if (answer := process.stdout.readline()).endswith(b"\n"):
            return answer
    is_slow = (status := process.wait()) == -signal.SIGPROF
    raise ChildError(f"takes more than {cpu_seconds:.2g} s" if is_slow else f"ended with status {status}", status)


def _stop(process: "subprocess.Popen[bytes] | None") -> None:
    if process:
        with suppress(BrokenPipeError), process:
            process.kill()


def _answer_parent(program: str, function: str) -> None:
    spec = importlib.util.spec_from_file_location("program", program)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # It ends the process, even inside one operation.
    for seconds in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, float(seconds))
        print(json.dumps(getattr(module, function)(json.loads(sys.stdin.buffer.readline()))), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    _answer_parent(*sys.argv[1:])
