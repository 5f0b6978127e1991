"""The checks of `mlxglm doctor`. No result holds a path or a name, so that each can go into a public report.

The checks that need MLX import it themselves, so that a broken install is a finding.
"""

import os
import platform
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import NamedTuple

from mlxglm.chat import ChatTokenizer
from mlxglm.encodings import KINDS
from mlxglm.formats import names
from mlxglm.formats.config import GLM_5_2
from mlxglm.formats.opening import open_checkpoint
from mlxglm.hub.locate import DEMO_FOLDER, home_of
from mlxglm.hub.names import RECOMMENDED_REPO
from mlxglm.measure.disk_speed import measure_disk
from mlxglm.measure.known_answers import known_answer
from mlxglm.measure.redaction import redact, redact_error
from mlxglm.plan.machine import this_machine
from mlxglm.plan.measured import all_measured
from mlxglm.settings import Settings
from mlxglm.sizes import format_size
from mlxglm.system import residency
from mlxglm.system.memory import memory_pressure, sysctl


class Finding(NamedTuple):
    subject: str
    result: str
    is_good: bool = True
    error: Exception | None = None  # that stopped the check


def run_checks(location: Path | None, settings: Settings) -> Iterator[Finding]:
    """Without a checkpoint it checks the demo, every build's kernels, and the disk where downloads go."""
    checks = {
        "Versions": _versions(),
        "Memory": _machine(settings),
        "Kernel": _kernels(settings.backend, location),
        "Disk": _disks(location, settings),
        "Bench": _kept_rates(settings.backend),
        "Known answer": _known_answer(location or DEMO_FOLDER, settings),
    }
    for subject, findings in checks.items():
        try:
            yield from findings
        except Exception as error:
            yield failure(subject, error)


def failure(subject: str, error: Exception) -> Finding:
    return Finding(subject, redact_error(error), False, error)


def _versions() -> Iterator[Finding]:
    macos, kernel = (
        platform.mac_ver()[0],
        re.sub(r"[^\d.].*", "", platform.release()),
    )  # Its suffix may name its builder.
    yield Finding("System", f"{f'macOS {macos}' if macos else f'{platform.system()} {kernel}'} on {platform.machine()}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("mlxglm", "mlx", "mlx-lm", "numpy", "tokenizers"))
    yield Finding("Versions", f"{packages}, Python {platform.python_version()}")


def _machine(settings: Settings) -> Iterator[Finding]:
    usual, given = asdict(Settings()), asdict(settings) | {"mirrors": len(settings.mirrors) or (), "cache_dir": None}
    if changed := [f"{name} {value}" for name, value in given.items() if value != usual[name]]:
        yield Finding("Settings", ", ".join(changed))
    machine = this_machine()
    sizes = (format_size(nbytes) for nbytes in (machine.ram_bytes, machine.free_bytes or 0, machine.default_budget))
    yield Finding("Memory", "{}, of which {} can be had; the default budget is {}".format(*sizes))
    if machine.working_set_bytes:
        yield Finding("Pressure", memory_pressure().name.lower())
        yield Finding("Chip", f"{machine.chip}, with a working set of {format_size(machine.working_set_bytes)}")
        wiring = f"on, renewed every {os.environ.get(residency.VARIABLE)} ms" if settings.wire else "off"
        yield Finding("Wiring", f"{wiring}; iogpu.wired_limit_mb is {sysctl('iogpu.wired_limit_mb') or 'not set'}")
        yield Finding("TF32", f"MLX_ENABLE_TF32 is {os.environ.get('MLX_ENABLE_TF32', 'not set')}")


def _kernels(backend: str, location: Path | None) -> Iterator[Finding]:
    """Checks and times the checkpoint's kernels, or on a Mac without one, those of every build."""
    import mlx.core as mx

    from mlxglm.ops.backends import choose_ops, describe_ops
    from mlxglm.ops.metal.ops import BLOCK_KERNELS, MetalOps
    from mlxglm.ops.selfcheck import examine

    every_kind = location is None and mx.metal.is_available()
    kinds = set(KINDS.values()) if every_kind else open_checkpoint(location or DEMO_FOLDER).kinds
    ops = choose_ops(backend, kinds)
    yield Finding("Back end", describe_ops(ops))
    stock_seconds = {}
    for report in examine(ops, kinds):
        result = redact(report.error) if report.error else "agrees with stock MLX"
        if report.seconds and report.stock_seconds:
            result += f"; {report.seconds * 1e3:.2f} ms against its {report.stock_seconds * 1e3:.2f} ms"
        if isinstance(ops, MetalOps) and report.name in ops.plans and not report.error:
            result += f", with the {ops.plans[report.name]} plan"
        if report.name in BLOCK_KERNELS and report.stock_seconds:
            stock_seconds[report.name] = report.stock_seconds
        yield Finding("Kernel", f"{report.name}: {result}", report.error is None)
    if stock_seconds:
        yield Finding("Fallback", _fallback_cost(stock_seconds))


def _fallback_cost(expert_seconds: dict[str, float]) -> str:
    """Forecasts a token's compute on stock MLX, by scaling one expert's time to all the weights it uses."""
    c = GLM_5_2
    expert = 3 * c.hidden * c.expert_width
    unrouted = sum(prod(shape) for name, shape in names.main_shapes(c).items() if name != names.EMBEDDING)
    experts_per_token = unrouted / expert + len(c.moe_layers) * c.experts_per_token
    low, high = (f"{pick(expert_seconds.values()) * experts_per_token:,.1f}" for pick in (min, max))
    return (
        f"on stock MLX alone, GLM-5.2 in these types would compute for {' to '.join(dict.fromkeys([low, high]))} s "
        "a token (a forecast from the times above)"
    )


def _disks(location: Path | None, settings: Settings) -> Iterator[Finding]:
    for folder in (location or home_of(RECOMMENDED_REPO), *settings.mirrors):
        try:
            rate = measure_disk(folder, seconds=1)
            yield Finding("Disk", f"{rate.bytes_per_second / 1e9:.2f} GB/s, read mode {rate.mode}")
        except OSError as error:
            yield Finding("Disk", f"not measured: {error.strerror}")


def _kept_rates(backend: str) -> Iterator[Finding]:
    for measured in all_measured(GLM_5_2, this_machine().chip, backend):
        products, attention, token_bytes = (f"{rate / 1e9:,.1f}" for rate in measured.rates)
        what = f"random layers of {measured.synthetic}" if measured.synthetic else "a checkpoint"
        yield Finding(
            "Bench", f"{what}: decodes {token_bytes} GB/s; {products} GFLOP/s in products, {attention} in attention"
        )


def _known_answer(location: Path, settings: Settings) -> Iterator[Finding]:
    from mlxglm.engine.engine import Engine
    from mlxglm.engine.follower import follow
    from mlxglm.engine.request import Request, Sampling

    checkpoint, tokenizer = open_checkpoint(location), ChatTokenizer(location)
    matrix = checkpoint.experts[checkpoint.config.moe_layers[0]][0][0]
    parts = f"MTP {'yes' if checkpoint.has_mtp else 'no'}, indexer {'yes' if checkpoint.has_indexer else 'no'}"
    yield Finding("Checkpoint", f"{len(checkpoint.shards)} shards, experts in {matrix.describe()}, {parts}")
    known = known_answer(checkpoint.config, matrix.encoding)
    if known is None:
        yield Finding("Known answer", "there is none for this checkpoint")
        return
    with Engine(location, settings, tokenizer) as engine:
        (sequence,) = engine.submit(Request(known.prompt, len(known.output), Sampling(temperature=0)))
        deque(follow(sequence), maxlen=0)
    tokens = [token.id for token in sequence.log]
    if tuple(tokens) == known.output:
        yield Finding("Known answer", f"all {len(tokens)} greedy tokens of {known.model} match")
    else:
        yield Finding("Known answer", f"{known.model} gives {list(known.output)}, and this gave {tokens}", False)
