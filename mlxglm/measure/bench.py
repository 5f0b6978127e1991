"""The measurements of `mlxglm bench`."""

import logging
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, islice
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.core import EngineCore
from mlxglm.engine.request import Grammar, Request, Sampling
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import SettingsError, reporting
from mlxglm.experts.work import Counters
from mlxglm.formats import names
from mlxglm.loading.build import Loaded
from mlxglm.measure.disk_speed import measure_disk
from mlxglm.ops.trials import attend_trial, mlps_trial
from mlxglm.plan.compute import Rates, pair_flops
from mlxglm.plan.footprint import Footprint
from mlxglm.plan.forecast import token_bytes
from mlxglm.plan.machine import this_machine
from mlxglm.plan.measured import Measured, keep_measured
from mlxglm.settings import Settings
from mlxglm.tiles import TILE_TOKENS

log = logging.getLogger(__name__)

SPLIT_TOKENS = 8
TIMED_QUERIES, TIMING_SECONDS = 64, 0.3
# Fixed text, so that every machine routes the same tokens, and no model can flatter the cache by looping.
TEXT = (
    "A mixture of experts sends each token through only a few of its many small networks. That makes it possible to "
    "keep most of the weights on a fast drive and to fetch them when the router asks. Whether this is pleasant depends "
    "on three numbers: how many bytes a token needs, how often they are already in memory, and how quickly the rest "
    "arrive. Suppose that a library owns twenty thousand books and has shelves for five hundred. Readers come back to "
    "some subjects all week, while other volumes are opened once a year. A good librarian notices both habits.\n\n"
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"
    "        return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2\n\n"
    "The ferry left at seven, before the fog had lifted, and by noon the island was in sight. We walked up from the "
    "harbour past the bakery and the school, asked twice for directions, and found the house with its shutters closed. "
    "If a train covers 240 kilometres in three hours, its average speed is 80 kilometres an hour. Water expands when "
    "it freezes, which is why pipes burst in winter and why lakes keep their ice on top, where it shelters the fish."
)


class Timing(NamedTuple):
    seconds: float
    used: Counters


class ForcedReply:
    """A request for the fixed text, of `tokens` in all, on an engine that is stepped by hand."""

    def __init__(self, core: EngineCore, tokenizer: ChatTokenizer, prompt_tokens: int, tokens: int) -> None:
        ids = list(islice(cycle(tokenizer.encode(TEXT)), tokens))
        prompt, reply = ids[:prompt_tokens], ids[prompt_tokens:]
        request = Request(prompt, len(reply), Sampling(temperature=0), grammar=Grammar(forced_tokens=reply))
        self._core, self._sequence = core, Sequence(1, request, tokens, tokenizer)
        core.scheduler.add(self._sequence)

    def generate(self, count: int) -> Timing:
        """Steps the engine until `count` more tokens have come."""
        sequence, model = self._sequence, self._core.runner.loaded.model
        goal, began, before = len(sequence.log) + count, time.perf_counter(), model.counters
        while len(sequence.log) < goal:
            self._core.step()
            if sequence.error:
                raise sequence.error
        return Timing(time.perf_counter() - began, model.counters - before)


def measure(
    location: Path, settings: Settings, tokenizer: ChatTokenizer, prompt_tokens: int, decode_tokens: int
) -> dict[str, Any]:
    core, needed = EngineCore(location, settings, tokenizer), prompt_tokens + 1 + decode_tokens + SPLIT_TOKENS
    if needed > core.plan.context_length:
        raise SettingsError(f"The run needs a context of {needed}. Raise --context-length, or ask for fewer tokens.")
    with reporting(SettingsError, "Could not measure the disk", "Use a copy in a writable folder."):
        disks = [measure_disk(folder, seconds=2) for folder in (location, *settings.mirrors)]
    loaded, generate = core.runner.loaded, ForcedReply(core, tokenizer, prompt_tokens, needed).generate
    log.info("Timing a prompt of %d tokens, then %d more one at a time.", prompt_tokens, decode_tokens)
    prefill = generate(1)
    decode_seconds, used = decode = generate(decode_tokens)
    timings = loaded.model.stack.timings = defaultdict(float)
    seconds, waits = generate(SPLIT_TOKENS)
    core.close()
    split = {
        "read_wait": waits.wait_seconds,
        "experts": timings["mlp"] - waits.wait_seconds,
        "attention": timings["attention"],
        "host": seconds - timings["mlp"] - timings["attention"],
    }
    disk_rate = sum(disk.bytes_per_second for disk in disks)
    footprint, busy_seconds = core.plan.footprint, (decode_seconds - used.wait_seconds) / decode_tokens
    rates = Rates(*time_arithmetic(loaded), token_bytes(footprint, used.skips / used.chosen) / busy_seconds)
    keep_measured(Measured.of(footprint, rates), footprint.config, this_machine().chip, settings.backend)
    return {
        "system": platform.platform(),
        "backend": loaded.model.ops.name,
        "expert_slots": core.plan.expert_slots,
        "disk_gbps": disk_rate / 1e9,
        "read_mode": loaded.reader.drives[0].mode,
        "prompt_tokens": prompt_tokens,
        "prefill_tokens_per_second": prompt_tokens / prefill.seconds,
        "decode_tokens": decode_tokens,
        "decode_tokens_per_second": decode_tokens / decode_seconds,
        "hit_rate": used.hits / used.chosen,
        "skip_below": settings.skip_below,
        "reads_skipped": used.skips / max(1, used.skips + used.misses),
        "share_of_disk_limit": used.bytes_read / decode_seconds / (disk_rate * settings.macs),
        "token_seconds": {name: total / SPLIT_TOKENS for name, total in split.items()},
        "layer_seconds": layer_seconds(footprint, decode) / decode_tokens,
        "prefill_layer_seconds": layer_seconds(footprint, prefill),
        "product_gflops": rates.products / 1e9,
        "attention_gflops": rates.attention / 1e9,
    }


def layer_seconds(footprint: Footprint, timing: Timing) -> float:
    """One MoE layer's part of the time: its share of the waits for reads, and of the rest by its weights."""
    c, waits = footprint.config, timing.used.wait_seconds
    weights = {name: prod(shape) for name, shape in names.main_shapes(c).items() if name != names.EMBEDDING}
    routed = c.experts_per_token * 3 * c.hidden * c.expert_width
    own = routed + sum(count for name, count in weights.items() if name.startswith(names.layer_prefix(c.moe_layers[0])))
    share = own / (sum(weights.values()) + len(c.moe_layers) * routed)
    return waits / len(c.moe_layers) + (timing.seconds - waits) * share


def time_arithmetic(loaded: Loaded) -> tuple[float, float]:
    """The FLOP/s of a long prompt's products and of its attention, at the model's shapes."""
    c = loaded.model.config

    def flops(count: int, trial: Callable[..., mx.array]) -> float:
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < TIMING_SECONDS:  # The first run compiles.
            began = time.perf_counter()
            mx.eval(trial(loaded.model.ops))
            times.append(time.perf_counter() - began)
        return count / statistics.median(times[1:])

    encodings = [placement.encoding for placement in loaded.stores[0].layouts[c.moe_layers[-1]][0].placements]
    keys = c.index_topk or 2048
    products = mlps_trial([TILE_TOKENS], c.hidden, c.expert_width, encodings)
    attention = attend_trial(TIMED_QUERIES, c.heads, c.latent_dim, c.kv_rank, 2 * keys + TIMED_QUERIES, keys)
    return (
        flops(6 * TILE_TOKENS * c.hidden * c.expert_width, products),
        flops(TIMED_QUERIES * keys * pair_flops(c), attention),
    )
