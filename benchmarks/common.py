"""What the benchmarks share."""

import argparse
import resource
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.forward import states_of
from mlxglm.engine.engine import Engine
from mlxglm.engine.follower import follow
from mlxglm.engine.request import Request
from mlxglm.engine.sequence import Sequence
from mlxglm.experts.drives import Drive
from mlxglm.experts.work import Counters
from mlxglm.model.cache import KVCache
from mlxglm.model.glm import Glm
from mlxglm.ops.host import to_host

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


def run_all(engine: Engine, requests: Iterable[Request]) -> list[Sequence]:
    sequences = engine.submit(*requests)
    for sequence in sequences:
        deque(follow(sequence), maxlen=0)
    return sequences


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float
    counters: Counters

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def time_passes(model: Glm, cache: KVCache, passes: list[list[int]], skip_below: float = 0.0) -> Timing:
    """Feeds each list of tokens in one pass, and computes the last one's logits. The engine is left out."""
    began, before = time.perf_counter(), model.counters
    for tokens in passes:
        to_host(model.head(states_of(model, tokens, cache, skip_below=skip_below)[-1:]))
    return Timing(sum(map(len, passes)), time.perf_counter() - began, model.counters - before)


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
