"""Peak memory against the plan, while generating from the full-size checkpoint.

python -m benchmarks.memory FULL
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.common import parser_for, peak_bytes, random_tokens, run_all
from mlxglm.chat import ChatTokenizer
from mlxglm.engine.engine import Engine
from mlxglm.engine.request import Request
from mlxglm.settings import Settings
from mlxglm.sizes import GIB


def main() -> None:
    folder = parser_for(__doc__, "full").parse_args().full
    settings = Settings(memory_budget=18 * GIB, context_length=4096, mtp="on", prompt_cache="disk")
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        Engine(folder, replace(settings, cache_dir=Path(cache_dir)), ChatTokenizer(folder)) as engine,
    ):
        stats = run_all(engine, [Request(random_tokens(4), max_tokens=4)])[0].stats
    planned, peak = engine.plan.planned_bytes, peak_bytes()
    print(f"{stats.generated_tokens} tokens with {engine.plan.expert_slots} slots, MTP on, within 18 GiB")
    print(f"peak {peak / GIB:.2f} GiB of {planned / GIB:.2f} planned: {peak / planned:.1%}")


if __name__ == "__main__":
    main()
