"""A prompt that fills the slice's 4,096-token context: its reads, its memory, and its cost after a restart.

python -m benchmarks.long_prompt SLICE
"""

import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.common import parser_for, peak_bytes, random_tokens, run_all
from mlxglm.chat import ChatTokenizer
from mlxglm.engine.engine import Engine
from mlxglm.engine.request import Request
from mlxglm.experts.reader import Load, Reader
from mlxglm.experts.store import LayerVisit
from mlxglm.formats.layout import Layout
from mlxglm.settings import Settings
from mlxglm.sizes import GIB


def first_token(folder: Path, cache_dir: Path, *, report: bool) -> float:
    settings = Settings(memory_budget=4 * GIB, context_length=4096, mtp="off", prompt_cache="disk", cache_dir=cache_dir)
    reads: Counter[Layout] = Counter()
    waits, start, close = [], Reader.start, LayerVisit.close

    def counted(reader: Reader, layout: Layout, *arguments: object) -> Load:
        reads[layout] += 1
        return start(reader, layout, *arguments)

    def closed(visit: LayerVisit) -> None:
        waits.append(visit._store.counters.wait_seconds)
        close(visit)

    with Engine(folder, settings, ChatTokenizer(folder)) as engine:
        Reader.start, LayerVisit.close = counted, closed
        began = time.perf_counter()
        stats = run_all(engine, [Request(random_tokens(4095), max_tokens=1)])[0].stats
        seconds = time.perf_counter() - began
        Reader.start, LayerVisit.close = start, close
    if report:
        planned, peak = engine.plan.planned_bytes, peak_bytes()
        print(f"{stats.prompt_tokens} tokens at {stats.prompt_tokens / seconds:.1f} tok/s")
        print(f"{len(reads)} experts read, the most times for one being {max(reads.values())}")
        print(f"waiting for reads: {waits[-1]:.2f} of {seconds:.1f} s")
        print(f"peak {peak / GIB:.2f} GiB of {planned / GIB:.2f} planned: {peak / planned:.1%}")
    return seconds


def main() -> None:
    folder = parser_for(__doc__, "slice").parse_args().slice
    with tempfile.TemporaryDirectory() as cache_dir:
        cold = first_token(folder, Path(cache_dir), report=True)
        warm = first_token(folder, Path(cache_dir), report=False)
    print(f"first token: {cold:.1f} s cold, {warm:.2f} s from a new engine on the same cache: {cold / warm:.0f} times")


if __name__ == "__main__":
    main()
