"""The command line in a process of its own, as a user runs it."""

import json
import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

MLXGLM = [sys.executable, "-m", "mlxglm"]


def mlxglm(*arguments, code=0, **options):
    result = subprocess.run([*MLXGLM, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def started(command, **options):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def url_of(server):
    """Waits until the server is ready."""
    lines = []
    for line in server.stderr:
        lines.append(line)
        if match := re.search(r"http://127\.0\.0\.1:\d+", line):
            return match[0]
    raise AssertionError("".join(lines))


def complete(url, **body):
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=200) as response:
        return json.load(response)
