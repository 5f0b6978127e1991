"""`mlxglm doctor`."""

import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.launch import Launch, prepare
from mlxglm.plan.settings import Settings, format_size

if TYPE_CHECKING:
    from mlxglm.ops.protocol import Ops

Finding = tuple[str, str, bool]  # subject, result, whether it is good


@flags.with_groups(values=flags.model_flags)
def doctor(
    values: flags.Values,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Also check this checkpoint's known answer.")
    ] = None,
    max_tokens: flags.MaxTokens = None,
) -> None:
    """Check the install, the kernels and the disk. Paste the output into a bug report. Exits 1 if a check fails."""
    from mlxglm.checkpoint.locate import DEMO, RECOMMENDED_REPO, home_of
    from mlxglm.ops.backends import choose_ops

    launch, healthy = prepare(model or DEMO, values), True
    sections = (
        _versions(),
        _kernels(choose_ops(Settings(**values).backend)),
        _disks([launch.folder if model else home_of(RECOMMENDED_REPO), *launch.settings.mirrors]),
        _known_answer(launch),
    )
    for subject, result, good in (finding for section in sections for finding in section):
        typer.echo(f"{subject:<16}{'' if good else 'FAILED: '}{result}")
        healthy &= good
    raise typer.Exit(0 if healthy else 1)


def _versions() -> Iterator[Finding]:
    from importlib.metadata import version

    import mlx.core as mx

    from mlxglm.plan.machine import this_machine

    packages = ", ".join(f"{name} {version(name)}" for name in ("mlxglm", "mlx", "mlx-lm", "numpy", "tokenizers"))
    yield "Versions", f"{packages}, Python {sys.version.split()[0]}", True
    yield "System", platform.platform(), True
    machine = this_machine()
    yield "Memory", f"{format_size(machine.ram_bytes)}, {format_size(machine.free_bytes or 0)} free", True
    if machine.working_set_bytes:
        chip = mx.device_info(mx.Device(mx.gpu))["device_name"]
        yield "GPU", f"{chip}, working set {format_size(machine.working_set_bytes)}", True


def _kernels(ops: "Ops") -> Iterator[Finding]:
    from mlxglm.ops.metal import MetalOps
    from mlxglm.ops.selfcheck import examine

    own = f", with our kernels for {', '.join(sorted(ops.kernels)) or 'nothing'}" if isinstance(ops, MetalOps) else ""
    yield "Back end", ops.name + own, True
    for report in examine(ops):
        result = report.error or "agrees with stock MLX"
        if report.seconds and report.stock_seconds:
            result += f"; {report.seconds * 1e3:.2f} ms against its {report.stock_seconds * 1e3:.2f} ms"
        yield "Kernel", f"{report.name}: {result}", report.error is None


def _disks(folders: list[Path]) -> Iterator[Finding]:
    from mlxglm.plan.disk import measure_disk

    for folder in folders:
        try:
            rate = measure_disk(folder, seconds=1)
            yield "Disk", f"{rate.bytes_a_second / 1e9:.2f} GB/s, read mode {rate.mode}", True
        except OSError as error:
            yield "Disk", f"not measured: {error.strerror}", True


def _known_answer(launch: Launch) -> Iterator[Finding]:
    from mlxglm.checkpoint.index import open_checkpoint
    from mlxglm.cli.known_answers import known_answer
    from mlxglm.cli.progress import prefill_bar
    from mlxglm.engine.events import Finished, Progress, Token
    from mlxglm.engine.request import Request, Sampling

    checkpoint = open_checkpoint(launch.folder)
    experts = checkpoint.experts[checkpoint.config.sparse_layers[0]][0][0].describe()
    parts = f"MTP {'yes' if checkpoint.has_mtp else 'no'}, indexer {'yes' if checkpoint.has_indexer else 'no'}"
    yield "Checkpoint", f"{len(checkpoint.shards)} shards, experts in {experts}, {parts}", True
    known = known_answer(checkpoint.config, experts)
    if known is None:
        yield "Known answer", "there is none for this checkpoint", True
        return
    tokens = []
    with launch.load() as engine, prefill_bar() as show:
        for event in engine.events(Request(known.prompt, len(known.output), Sampling(temperature=0))):
            if isinstance(event, Progress):
                show(event)
            elif isinstance(event, Token):
                tokens.append(event.id)
            elif isinstance(event, Finished) and event.error:
                raise event.error
    if tuple(tokens) == known.output:
        yield "Known answer", f"all {len(tokens)} greedy tokens of {known.model} match", True
    else:
        yield "Known answer", f"{known.model} gives {list(known.output)}, and this gave {tokens}", False
