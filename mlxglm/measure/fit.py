"""What `mlxglm fit` works out for one model: its sizes, the drives' rates, its plan and its forecast."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlxglm.errors import CheckpointError, DownloadError, SettingsError
from mlxglm.formats.opening import open_checkpoint
from mlxglm.hub import locate
from mlxglm.hub.names import RECOMMENDED_REPO, full_name
from mlxglm.measure.disk_speed import kept_disk_rate, measure_disk
from mlxglm.plan.builds import published_builds
from mlxglm.plan.compute import Compute
from mlxglm.plan.footprint import Footprint, measure_footprint, recommended_footprint
from mlxglm.plan.forecast import ASSUMED_SSD_GBPS, Forecast, forecast_speed
from mlxglm.plan.machine import MAC_MEMORY_GIB, Machine, mac_with
from mlxglm.plan.measured import compute_for
from mlxglm.plan.memory import Plan, plan_memory, plan_worker
from mlxglm.settings import Settings
from mlxglm.sizes import GIB

log = logging.getLogger(__name__)


class DiskRates(NamedTuple):
    rates: list[float]  # bytes a second
    origin: str


class Assessment(NamedTuple):
    machine: Machine
    plan: Plan
    all_slots: int  # on all Macs, in a short conversation
    forecast: Forecast | None  # None if it does not fit
    full_context_forecast: Forecast | None
    compute: Compute


def assess(
    footprint: Footprint, machine: Machine, settings: Settings, drives: DiskRates, compute: Compute | None = None
) -> Assessment:
    plan = plan_memory(footprint, machine, settings)
    remote = (settings.macs - 1) * plan_worker(footprint, machine, settings).expert_slots if settings.macs > 1 else 0
    compute = compute or compute_for(footprint, machine, settings.backend)
    forecast = partial(
        forecast_speed, drive_rates=drives.rates, macs=settings.macs, compute=compute, skip_below=settings.skip_below
    )
    sparse = bool(footprint.indexer_bytes) and settings.attention != "dense"
    short, full = (
        forecast(footprint, division.expert_slots + remote, sparse=sparse) if plan.fits else None
        for division in (plan.short, plan.full_context)
    )
    return Assessment(machine, plan, plan.expert_slots + remote, short, full, compute)


def assess_macs(footprint: Footprint, settings: Settings, drives: DiskRates) -> list[Assessment]:
    """For an idle Mac of each size, at its default budget."""
    automatic = replace(settings, memory_budget=None)
    return [assess(footprint, mac_with(gib * GIB), automatic, drives) for gib in MAC_MEMORY_GIB]


def measure_drives(folder: Path, mirrors: Sequence[Path]) -> DiskRates:
    for mirror in mirrors:
        if not mirror.is_dir():
            raise SettingsError(f"The mirror {mirror} is not a folder. Correct it, or give its rate with --ssd-gbps.")
    if not (mirrors or folder.exists()) and (kept := kept_disk_rate(folder)):  # It read far more than we would.
        return DiskRates([kept], "as `mlxglm bench --synthetic` measured it here")
    try:
        rates = [measure_disk(each) for each in (folder, *mirrors)]
    except OSError as error:
        log.warning("Could not measure the disk (%s). Give its rate with --ssd-gbps.", error.strerror)
        return DiskRates([ASSUMED_SSD_GBPS * 1e9], "assumed")
    return DiskRates([rate.bytes_per_second for rate in rates], f"measured here, {rates[0].mode}")


def find_footprint(model: str | None) -> tuple[str, Footprint, Path]:
    """A name for the model, its sizes, and the place where it is or would be."""
    if model is None:
        return RECOMMENDED_REPO, recommended_footprint(), locate.home_of(RECOMMENDED_REPO)
    model = full_name(model)
    try:
        folder = locate.locate(model)
        checkpoint = open_checkpoint(folder)
    except CheckpointError:
        if not locate.is_hub_id(model):
            raise
        return model, _remote_footprint(model), locate.home_of(model)
    return "demo, a tiny test model" if model == locate.DEMO else model, measure_footprint(checkpoint), folder


def _remote_footprint(hub_id: str) -> Footprint:
    """From the headers on the Hub. If those are out of reach, a published build has the sizes of the table."""
    from mlxglm.hub.remote import remote_checkpoint  # Its HTTP client is slow to import.

    try:
        footprint, recommended = measure_footprint(remote_checkpoint(hub_id)), recommended_footprint()
    except DownloadError as error:
        if not (build := next((b for b in published_builds() if b.hub_id.lower() == hub_id.lower()), None)):
            raise
        log.warning("Planning from the sizes that mlxglm knows for %s, without its headers. %s", build.name, error)
        return build.footprint
    if footprint.config == recommended.config and not locate.split_model(hub_id)[1]:  # `download` adds the indexer.
        return replace(footprint, indexer_bytes=footprint.indexer_bytes or recommended.indexer_bytes)
    return footprint
