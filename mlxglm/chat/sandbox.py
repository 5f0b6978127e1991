"""Renders jinja templates in a child process.

jinja's sandbox keeps a template from Python's objects, but one filter or operator can still fill the memory.
"""

import json
import os
import threading
from pathlib import Path
from typing import Any

from mlxglm.sizes import MIB
from mlxglm.system.child import Child, ChildError

MAX_BYTES = 512 * MIB
BASE_SECONDS, MAX_SECONDS = 2.0, 20.0  # of processor time
BYTES_A_SECOND = 100_000  # of a job, for which it gets more time

_child = Child(Path(__file__).with_name("sandbox_child.py"), "answer")
_lock = threading.Lock()  # One job at a time, so that MAX_BYTES bounds them all.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def run_in_sandbox(job: dict[str, Any]) -> dict[str, Any]:
    """Thread-safe. The job and the answer are those of `sandbox_child.answer`."""
    line = json.dumps(job, default=dict).encode()  # for any Mapping
    seconds = min(MAX_SECONDS, BASE_SECONDS + len(line) / BYTES_A_SECOND)
    try:
        with _lock:
            return dict(json.loads(_child.call(line, seconds, MAX_BYTES)))
    except ChildError as error:
        return {"error": f"It {error}."}
