"""Decode and prefill on the slice against Colibri and against the disk, with the same tokens and 24 slots.

    python -m benchmarks.peer SLICE COLIBRI

COLIBRI is the path of its built engine. Both sides read uncached. Colibri runs at its fastest, which rounds
activations to int8; the cpu back end does not round them.
"""

import json
import mmap
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.common import Figures, alternate, parser_for, random_tokens, time_passes
from mlxglm.chat import ChatTokenizer
from mlxglm.experts.reader import Reader
from mlxglm.formats.layout import Read
from mlxglm.loading.build import load_model
from mlxglm.model.glm import Glm
from mlxglm.settings import Settings
from mlxglm.system.uncached import open_uncached

COLIBRI_SETTINGS = "PIPE=1 DIRECT=1 PILOT=1 PILOT_REAL=1 MTP=0 AUTOPIN=0 CAP_RAISE=0"
SLOTS_PER_LAYER, WARM_UP, DECODED, PROMPT = 8, 4, 24, 256


def load(folder: Path) -> Glm:
    return load_model(
        folder, Settings(backend="cpu", mtp="off", expert_slots=3 * SLOTS_PER_LAYER, context_length=4096)
    ).model


def our_decode(folder: Path, tokens: list[int], reads: list[Read]) -> Figures:
    """Leaves what it read in `reads`."""
    model = load(folder)
    cache = model.make_cache()
    time_passes(model, cache, [tokens[:WARM_UP]])
    with mock.patch.object(Reader, "start", autospec=True, side_effect=Reader.start) as start:
        timing = time_passes(model, cache, [[token] for token in tokens[WARM_UP:]])
    reads[:] = [read for call in start.call_args_list for read in call.args[1].reads]
    return {"tok/s": timing.tokens_per_second, "GB/s": timing.counters.bytes_read / timing.seconds / 1e9}


def our_prefill(folder: Path, tokens: list[int]) -> Figures:
    model = load(folder)
    timing = time_passes(model, model.make_cache(), [tokens])
    return {"tok/s": timing.tokens_per_second, "GB/s": timing.counters.bytes_read / timing.seconds / 1e9}


def disk_alone(reads: list[Read]) -> Figures:
    """The same reads with nothing else to do. A virtual disk's host may cache them, so only they compare."""
    descriptors = {path: open_uncached(path)[0] for path in {read.path for read in reads}}

    def take_share(_: int) -> int:
        with mmap.mmap(-1, max(read.nbytes for read in reads)) as buffer, memoryview(buffer) as view:
            return sum(os.preadv(descriptors[r.path], [view[: r.nbytes]], r.offset) for r in queue)

    queue, began = iter(reads), time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        rate = sum(pool.map(take_share, range(8))) / (time.perf_counter() - began)
    for descriptor in descriptors.values():
        os.close(descriptor)
    return {"GB/s": rate / 1e9}


def run_colibri(program: Path, folder: Path, pattern: str, expected_tokens: int, **settings: str) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        # It writes usage files beside the shards, so it gets a folder of links.
        for path in folder.iterdir():
            Path(scratch, path.name).symlink_to(path.resolve())
        environment = os.environ | dict(pair.split("=") for pair in COLIBRI_SETTINGS.split()) | settings
        command = [program.resolve(), str(SLOTS_PER_LAYER), "4", "4"]
        output = subprocess.run(
            command, env=environment | {"SNAP": scratch}, cwd=scratch, capture_output=True, check=True
        )
    match = re.search(pattern, output.stdout.decode(errors="replace"))
    if not match or int(match[1]) != expected_tokens:
        raise SystemExit(f"Colibri did not report {expected_tokens} tokens:\n{output.stdout.decode(errors='replace')}")
    return {"tok/s": expected_tokens / float(match[2])}


def colibri_decode(program: Path, folder: Path, tokens: list[int]) -> Figures:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as ids:
        json.dump({"prompt_ids": tokens[: WARM_UP + 1], "full_ids": [*tokens, 0]}, ids)
        ids.flush()
        return run_colibri(
            program, folder, r"REPLAY decode: (\d+) tokens in ([\d.]+)s", DECODED, REPLAY="1", REF=ids.name
        )


def prompt_text(tokenizer: ChatTokenizer) -> str:
    """Colibri takes its prompt as text: whole words, which tokenize one way only."""
    words = [tokenizer.decode([token]) for token in random_tokens(20 * PROMPT, seed=1)]
    return "".join([word for word in words if re.fullmatch(" [a-z]+", word)][:PROMPT])


def main() -> None:
    parser = parser_for(__doc__, "slice", "colibri")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder, program, tokens = arguments.slice, arguments.colibri, random_tokens(WARM_UP + DECODED)
    reads: list[Read] = []
    our_decode(folder, tokens, reads)  # so that no contender is the first to touch these bytes
    decode = alternate(
        {
            "mlxglm": lambda: our_decode(folder, tokens, reads),
            "disk": lambda: disk_alone(reads),
            "Colibri": lambda: colibri_decode(program, folder, tokens),
        },
        arguments.rounds,
    )
    ours, theirs, disk = decode["mlxglm"], decode["Colibri"]["tok/s"], decode["disk"]["GB/s"]
    print(f"decode: {ours['tok/s']:.2f} tok/s, Colibri {theirs:.2f}: {ours['tok/s'] / theirs:.2f} times")
    print(f"needed bytes: {ours['GB/s']:.2f} GB/s, disk {disk:.2f}: {ours['GB/s'] / disk:.0%}", flush=True)

    tokenizer = ChatTokenizer(folder)
    text, pattern = prompt_text(tokenizer), r"prefill (\d+) tokens in ([\d.]+)s"
    ids = tokenizer.encode(text)
    prefill = alternate(
        {
            "mlxglm": lambda: our_prefill(folder, ids),
            "Colibri": lambda: run_colibri(
                program, folder, pattern, len(ids), PROMPT=text, NGEN="1", CHAT_TEMPLATE="0"
            ),
        },
        arguments.rounds,
    )
    ours, theirs = prefill["mlxglm"], prefill["Colibri"]["tok/s"]
    print(f"prefill of {len(ids)}: {ours['tok/s']:.2f} tok/s, Colibri {theirs:.2f}: {ours['tok/s'] / theirs:.2f} times")
    print(f"needed bytes: {ours['GB/s']:.2f} GB/s")


if __name__ == "__main__":
    main()
