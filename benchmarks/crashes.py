"""Kills a server of the tiny test model at seeded moments, and checks its answers and its cache after each restart.

    python -m benchmarks.crashes [--kills 50]

Each round finishes one new prompt, waits two seconds, then starts another and sends SIGKILL: during its prefill,
during its decoding, or as soon as a cache file is being written. Right answers come from a server with no disk cache.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.common import parser_for

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ANIMALS = ("cat", "robot", "whale", "duck", "tiger", "mouse", "dragon", "goat", "bear", "frog")


@contextmanager
def server(*flags: str) -> Iterator[str]:
    """Its URL. Leaving the block sends SIGKILL."""
    command = [sys.executable, "-m", "mlxglm", "serve", "demo", "--port", "0", "--kv-dtype", "float32", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://127[\d.:]+\d", line)))
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url
        finally:
            process.kill()


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with OPENER.open(request, timeout=60) as response:
        return json.load(response)


def ask(url: str, messages: list[dict[str, str]]) -> tuple[str, float]:
    """The answer, and the share of the prompt that was cached."""
    reply = call(f"{url}/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 24})
    usage = reply["usage"]
    return reply["choices"][0]["message"]["content"], usage["prompt_tokens_details"]["cached_tokens"] / usage[
        "prompt_tokens"
    ]


def conversation(chance: random.Random) -> list[dict[str, str]]:
    messages = []
    for _ in range(chance.randint(5, 12)):
        words = " ".join(chance.choices(ANIMALS, k=4))
        messages += [{"role": "user", "content": f"Repeat: {words}"}, {"role": "assistant", "content": words}]
    return [*messages, {"role": "user", "content": f"Count to {chance.randint(12, 40)}."}]


def interrupt(url: str, messages: list[dict[str, str]], moment: str, cache_dir: Path, chance: random.Random) -> bool:
    """Start a request, and return at `moment`, or else with False when the request has ended."""

    def doomed() -> None:
        with suppress(OSError):
            ask(url, messages)

    def reached() -> bool:
        if moment == "cache write":
            return any(path not in litter for path in cache_dir.glob("*/*/*/*.tmp"))
        return f'"{moment}"' in json.dumps(call(f"{url}/stats")["jobs"])

    litter, request = set(cache_dir.glob("*/*/*/*.tmp")), threading.Thread(target=doomed, daemon=True)
    request.start()
    while request.is_alive():
        with suppress(FileNotFoundError):
            if reached():
                time.sleep(0 if moment == "cache write" else chance.random() * 0.1)
                return True
    return False


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, chance, moments, reuses, earlier = parser.parse_args().kills, random.Random(0), Counter(), [], []
    with tempfile.TemporaryDirectory() as cache_dir, server("--no-disk-cache", "--mtp", "off") as oracle:
        for number in range(kills + 1):
            with server("--cache-dir", cache_dir, "--mtp", "on") as url:
                answers = [ask(url, messages) for messages in earlier]
                if [text for text, _ in answers] != [ask(oracle, messages)[0] for messages in earlier]:
                    raise SystemExit(f"A wrong answer after kill {number}.")
                reuses += [reuse for _, reuse in answers[:1]]
                if number < kills:
                    earlier, moment = (
                        [conversation(chance), conversation(chance)],
                        ("prefill", "decode", "cache write")[number % 3],
                    )
                    ask(url, earlier[0])
                    time.sleep(2)
                    moments[moment if interrupt(url, earlier[1], moment, Path(cache_dir), chance) else "idle"] += 1
    print(f"{kills} kills {dict(moments)}: all answers right, and finished prompts {min(reuses):.0%} reused or more")
    if min(reuses) < 0.85:
        raise SystemExit("That is under 85%.")


if __name__ == "__main__":
    main()
