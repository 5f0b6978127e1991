"""What the benchmarks share."""

import argparse
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from mlxglm.engine.engine import Engine
from mlxglm.engine.events import Event, Finished, Stats
from mlxglm.engine.request import Request
from mlxglm.experts.drives import Drive

Figures = dict[str, float]


def parser_for(doc: str | None, *folders: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in folders:
        parser.add_argument(name, type=Path)
    return parser


def alternate(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    """Each contender's median figures. They take turns, so that a noisy minute hits them all."""
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            runs[name].append(contenders[name]())
    return {name: {key: statistics.median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}


def random_tokens(count: int, seed: int = 0) -> list[int]:
    """Ordinary tokens of the tiny tokenizer, which random checkpoints borrow."""
    return np.random.default_rng(seed).integers(2028, size=count).tolist()


def run_all(engine: Engine, requests: Iterable[Request]) -> list[Stats]:
    events: SimpleQueue[Event] = SimpleQueue()
    jobs, finished = [engine.submit(request, events.put) for request in requests], []
    while len(finished) < len(jobs):
        if isinstance(event := events.get(), Finished):
            if event.error:
                raise event.error
            finished.append(event.stats)
    return finished


def peak_bytes() -> int:
    """This process's highest resident size so far."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the size of the parent.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def throttle(seconds_for: Callable[[Path, str, int], float]) -> None:
    """From now on, each drive serves reads one after another, each in `seconds_for(folder, shard, bytes)`."""
    read, lock, free_at = Drive.read, threading.Lock(), {}

    def slow_read(drive: Drive, path: str, offset: int, into: memoryview, needed: int) -> None:
        with lock:
            start = max(time.perf_counter(), free_at.get(drive.folder, 0.0))
            end = free_at[drive.folder] = start + seconds_for(drive.folder, path, needed)
        read(drive, path, offset, into, needed)
        time.sleep(max(0.0, end - time.perf_counter()))

    Drive.read = slow_read
