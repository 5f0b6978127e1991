"""`mlxglm bench`."""

import json
import logging
import platform
import time
from collections import defaultdict
from itertools import cycle, islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlxglm.cli import flags
from mlxglm.cli.launch import Launch, find_model
from mlxglm.errors import SettingsError

if TYPE_CHECKING:
    from mlxglm.experts.work import Counters

log = logging.getLogger(__name__)

SPLIT_TOKENS = 8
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


@flags.with_groups(values=flags.model_flags)
def bench(
    model: flags.Model,
    values: flags.Values,
    prompt_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The length of the timed prompt.")] = 128,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens to decode.")] = 32,
    as_json: flags.Json = False,
) -> None:
    """Measure the disk, prefill and plain decoding, without drafts. The real model takes a few minutes."""
    result = _measure(find_model(model, values | {"mtp": "off", "draft_kind": "auto"}), prompt_tokens, max_tokens)
    if as_json:
        typer.echo(json.dumps(result, indent=2))
        return
    split = ", ".join(f"{name.replace('_', ' ')} {1e3 * s:.1f} ms" for name, s in result["token_seconds"].items())
    typer.echo(
        f"System        {result['system']}, {result['backend']} back end, {result['expert_slots']:,} expert slots\n"
        f"Disk          {result['disk_gbps']:.2f} GB/s ({result['read_mode']})\n"
        f"Prefill       {result['prefill_tokens_per_second']:.2f} tok/s over {prompt_tokens} tokens\n"
        f"Decode        {result['decode_tokens_per_second']:.2f} tok/s over {max_tokens} tokens\n"
        f"Hit rate      {result['hit_rate']:.1%}\n"
        f"Disk's limit  {result['share_of_disk_limit']:.0%} reached while decoding\n"
        f"A token       {split}"
    )


def _measure(launch: Launch, prompt_tokens: int, decode_tokens: int) -> dict[str, Any]:
    from mlxglm.engine.core import EngineCore
    from mlxglm.engine.request import Grammar, Request, Sampling
    from mlxglm.engine.sequence import Sequence
    from mlxglm.experts.disk_speed import measure_disk
    from mlxglm.system.awake import Awake

    needed = prompt_tokens + 1 + decode_tokens + SPLIT_TOKENS
    Awake().set(working=True)
    core = EngineCore(*launch)
    if needed > core.plan.context_length:
        raise SettingsError(f"The run needs a context of {needed}. Raise --context-length, or ask for fewer tokens.")
    try:
        disks = [measure_disk(folder, seconds=2) for folder in (launch.location, *launch.settings.mirrors)]
    except OSError as error:
        raise SettingsError(f"Could not measure the disk: {error.strerror}. Use a copy in a writable folder.") from None
    loaded, tokens = core.runner.loaded, list(islice(cycle(launch.tokenizer.encode(TEXT)), needed))
    prompt, reply = tokens[:prompt_tokens], tokens[prompt_tokens:]
    request = Request(prompt, len(reply), Sampling(temperature=0), grammar=Grammar(forced_tokens=reply))
    core.scheduler.add(sequence := Sequence(1, request, needed, launch.tokenizer))

    def generate(count: int) -> tuple[float, "Counters"]:
        """Steps the engine until `count` more tokens have come. Returns the seconds and the expert counters."""
        goal, began, before = len(sequence.log) + count, time.perf_counter(), loaded.model.counters
        while len(sequence.log) < goal:
            core.step()
            if sequence.error:
                raise sequence.error
        return time.perf_counter() - began, loaded.model.counters - before

    log.info("Timing a prompt of %d tokens, then %d more one at a time.", prompt_tokens, decode_tokens)
    prefill_seconds, _ = generate(1)
    decode_seconds, used = generate(decode_tokens)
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
    return {
        "system": platform.platform(),
        "backend": loaded.model.ops.name,
        "expert_slots": core.plan.expert_slots,
        "disk_gbps": disk_rate / 1e9,
        "read_mode": loaded.reader.drives[0].mode,
        "prompt_tokens": prompt_tokens,
        "prefill_tokens_per_second": prompt_tokens / prefill_seconds,
        "decode_tokens": decode_tokens,
        "decode_tokens_per_second": decode_tokens / decode_seconds,
        "hit_rate": used.hits / (used.hits + used.misses),
        "share_of_disk_limit": used.bytes_read / decode_seconds / (disk_rate * launch.settings.macs),
        "token_seconds": {name: total / SPLIT_TOKENS for name, total in split.items()},
    }
