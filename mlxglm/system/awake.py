"""Keeps a Mac from idle sleep while there is work."""

import os
import shutil
import subprocess
from contextlib import suppress


class Awake:
    def __init__(self) -> None:
        self._program = shutil.which("caffeinate")  # part of macOS, and absent elsewhere
        self._process: subprocess.Popen[bytes] | None = None

    def set(self, working: bool) -> None:
        if working and self._program and self._process is None:
            # With -w it also ends when this process is killed.
            with suppress(OSError):
                self._process = subprocess.Popen([self._program, "-i", "-w", str(os.getpid())])
        elif not working and self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None
