"""`mlxglm fit`."""

import gc
import json
import math
from typing import Annotated

import typer

from mlxglm.cli import flags
from mlxglm.cli.startup import next_step
from mlxglm.errors import SettingsError
from mlxglm.settings import Settings
from mlxglm.sizes import parse_size


@flags.with_groups(values=flags.model_flags)
def fit(
    values: flags.Values,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Default: g64 and the other published builds, offline.")
    ] = None,
    ram: Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for an idle Mac with this much memory.")] = None,
    chip: Annotated[str | None, typer.Option(metavar="NAME", help="With --ram, its chip, such as 'M4 Pro'.")] = None,
    skus: Annotated[bool, typer.Option("--skus", help="Also tabulate Macs from 16 to 512 GB.")] = False,
    ssd_gbps: Annotated[
        list[float] | None,
        typer.Option(metavar="RATE", help="A drive's GB/s, once for each drive. Default: measured here."),
    ] = None,
    macs: Annotated[int, typer.Option(metavar="N", help="Plan for this many equal Macs.")] = 1,
    skip_below: flags.SkipBelow = Settings.skip_below,
    as_json: flags.Json = False,
    no_disk_cache: flags.NoDiskCache = False,
) -> None:
    """Say whether a model fits in memory, and forecast its speed, before you download it. Exits 1 if it does not."""
    gc.disable()  # The index is a million small objects without cycles, and the process ends soon.
    from mlxglm.cli.printing import eval_report, fit_builds, fit_report
    from mlxglm.measure.builds import assess_builds, recommend
    from mlxglm.measure.evaluation.report import last_report
    from mlxglm.measure.fit import DiskRates, assess, assess_macs, find_footprint, measure_drives
    from mlxglm.plan.compute import parse_chip
    from mlxglm.plan.machine import mac_with, this_machine

    values = flags.SERVING | values | flags.cache_flags(no_disk_cache=no_disk_cache)
    settings = Settings(**values, macs=macs, skip_below=skip_below)
    if not all(math.isfinite(rate) and 0.001 <= rate <= 1000 for rate in ssd_gbps or ()):
        raise SettingsError("--ssd-gbps must be a rate in GB/s from 0.001 to 1000, such as 6.5.")
    if chip is not None:
        parse_chip(chip)
        if ram is None:
            raise SettingsError("--chip describes a Mac that is only planned for, so give its memory with --ram too.")
    machine = this_machine() if ram is None else mac_with(parse_size(ram, "--ram"), chip)
    name, footprint, folder = find_footprint(model)
    given = [rate * 1e9 for rate in ssd_gbps or ()]
    drives = DiskRates(given, "as given") if given else measure_drives(folder, settings.mirrors)
    assessment = assess(footprint, machine, settings, drives)
    others = assess_macs(footprint, settings, drives) if skus else []
    choices = assess_builds(machine, settings, drives) if model is None else []
    recommended = recommend(choices, settings, drives) if choices else None
    evaluated = last_report(folder)
    if as_json:
        result = fit_report.as_json(name, drives, assessment, others)
        result |= {"eval": evaluated.as_json()} if evaluated else {}
        typer.echo(json.dumps(result | (fit_builds.as_json(choices, recommended) if choices else {}), indent=2))
    else:
        fit_report.show(name, drives, assessment, others)
        if evaluated:
            typer.echo("\nThe last result of `mlxglm eval` for this checkpoint, with the settings that it had:")
            eval_report.show(evaluated)
        if choices:
            fit_builds.show(choices, recommended, settings)
        if recommended and not recommended.choice.is_downloaded:
            typer.echo(f"  {recommended.choice.command}\n`download` takes any name in the table. {next_step()}")
            if settings.memory_budget:
                typer.echo("Give it the same --memory-budget.")
    raise typer.Exit(0 if assessment.plan.fits else 1)
