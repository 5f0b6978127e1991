"""Drafts and batches on the tiny test model, with reads slowed to the real ratio of read time to compute time.

    python -m benchmarks.drafting [--ratio 6] [--slots 8]

A 32 GB Mac reads for about 6 times as long as it computes, with under a fifth of the experts cached. A 128 GB one
reads for 1.3 times as long (--ratio 1.3 --slots 50). The head is one layer in 6 here and one in 76 in GLM-5.2, so its
reads are scaled to their real share. Its compute is not, which counts against it.
"""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import mlx.core as mx

from benchmarks.common import Figures, alternate, parser_for, run_all, throttle
from mlxglm.chat import ChatTokenizer
from mlxglm.engine import core
from mlxglm.engine.engine import Engine
from mlxglm.engine.request import Request, Sampling
from mlxglm.hub.locate import DEMO_FOLDER
from mlxglm.loading.build import Loaded, load_model
from mlxglm.settings import Settings

TOKENIZER = ChatTokenizer(DEMO_FOLDER)
CASES = json.loads((Path(__file__).resolve().parents[1] / "tests/fixtures/mini-g64.expected.json").read_bytes())[
    "cases"
]
MTP_READ_SHARE = 5 / 75 * 37.8 / 21.2  # layers here against there, and an int8 expert against an int4 one
CROWD = (
    "hello",
    "identity",
    "sum_thinking",
    "count_across_topk",
    "repeat_multibyte",
    "chinese_emoji",
    "story",
    "raw_text",
)


def request(name: str, max_tokens: int) -> Request:
    prompt = next(case["prompt_ids"] for case in CASES if case["name"] == name)
    return Request(prompt, max_tokens, Sampling(temperature=0), TOKENIZER.stop_ids)


def decode(engine: Engine, name: str, max_tokens: int) -> Figures:
    (sequence,) = run_all(engine, [request(name, max_tokens)])
    stats = sequence.stats
    return {
        "tok/s": sequence.tokens_per_second,
        "bytes": stats.expert_bytes_read / stats.generated_tokens,
        "hits": stats.expert_hits / (stats.expert_hits + stats.expert_misses),
    }


def with_wrong_head(folder: Path, settings: Settings) -> Loaded:
    """Its drafts take as long, are as confident, and are wrong."""
    loaded = load_model(folder, settings)
    step = loaded.model.mtp.step
    loaded.model.mtp.step = lambda *arguments: 3 * mx.roll(step(*arguments), 1, axis=-1)
    return loaded


def compare(title: str, contenders: dict[str, Engine], name: str, max_tokens: int, rounds: int) -> None:
    figures = alternate(
        {label: partial(decode, engine, name, max_tokens) for label, engine in contenders.items()}, rounds
    )
    print(f"{title} (hit rate {figures['off']['hits']:.0%} without drafts)")
    for label, own in figures.items():
        speed = own["tok/s"] / figures["off"]["tok/s"]
        print(
            f"  {label:<18}{own['tok/s']:6.2f} tok/s {own['bytes'] / 1e3:6.0f} KB a token {speed:6.2f} times",
            flush=True,
        )


def compare_batches(slots: int) -> None:
    requests = [request(name, 32) for name in CROWD]
    for mtp in ("off", "on"):
        costs = []
        for batch in (1, 8):
            with Engine(DEMO_FOLDER, Settings(mtp=mtp, expert_slots=slots, batch=batch), TOKENIZER) as engine:
                run_all(engine, requests)
                totals = engine.totals()
            costs.append(totals.expert_bytes_read / totals.generated_tokens)
        print(f"eight requests, MTP {mtp}: together they read {costs[1] / costs[0]:.2f} of the bytes a token")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--ratio", type=float, default=6)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    compare_batches(arguments.slots)
    with ExitStack() as stack:

        def start(mtp: str) -> Engine:
            settings = Settings(mtp=mtp, expert_slots=arguments.slots)
            return stack.enter_context(Engine(DEMO_FOLDER, settings, TOKENIZER))

        contenders = {mtp: start(mtp) for mtp in ("off", "on", "auto")}
        core.load_model = with_wrong_head
        wrong = {"auto, wrong head": start("auto")}
        free = run_all(contenders["off"], [request("count_across_topk", 128)])[0].stats
        # An expert takes two reads: its scales and its weights.
        seconds_per_read = arguments.ratio * free.decode_seconds / (2 * free.expert_misses)
        throttle(lambda _, shard, __: seconds_per_read * (MTP_READ_SHARE if "out-mtp" in shard else 1))
        compare("predictable text", contenders | wrong, "count_across_topk", 128, arguments.rounds)
        compare("a story", contenders, "story", 64, arguments.rounds)


if __name__ == "__main__":
    main()
