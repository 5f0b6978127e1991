"""`mlxglm bench --synthetic`: the engine on a few random layers of the real size, and what that means for a build."""

import gc
import logging
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlxglm.chat import ChatTokenizer
from mlxglm.engine.core import EngineCore
from mlxglm.errors import SettingsError, reporting
from mlxglm.formats.checkpoint import Checkpoint
from mlxglm.formats.config import Config
from mlxglm.hub.locate import DEMO_FOLDER, home_of
from mlxglm.measure.bench import ForcedReply, Timing, layer_seconds, time_arithmetic
from mlxglm.measure.disk_speed import DiskRate, Scratch, keep_disk_rate, nearest_folder, read_at_random, scratch_file
from mlxglm.measure.fit import Assessment, DiskRates, assess
from mlxglm.measure.random_layers import RandomLayers, ScratchSources
from mlxglm.ops.backends import describe_ops
from mlxglm.plan.builds import Build
from mlxglm.plan.compute import Rates
from mlxglm.plan.footprint import Footprint, measure_footprint
from mlxglm.plan.forecast import token_bytes
from mlxglm.plan.machine import Machine, this_machine
from mlxglm.plan.measured import Measured, keep_measured
from mlxglm.plan.memory import plan_memory
from mlxglm.settings import Settings
from mlxglm.sizes import format_size, format_unequal
from mlxglm.system.files import SPARE_BYTES, require_volume
from mlxglm.system.uncached import open_uncached

log = logging.getLogger(__name__)

DEFAULT_BUILDS = ("UD-IQ2_M", "g64")  # one for each family of kernels
LAYERS = 6  # enough that a token's fixed costs are a small part of its time
VOCAB = 2112  # of the demo's tokenizer. The output head is counted by its bytes.
COPIES = 128  # of an expert in the file, which makes it 3.2 GB for the largest build
WARM_UP_TOKENS = 4  # The first steps compile.
DISK_SECONDS = 2
ELSEWHERE = "set HF_HUB_CACHE to a folder on the volume that you will download to"


class SyntheticResult(NamedTuple):
    build: Build
    system: str
    backend: str
    disk: DiskRate
    scratch_bytes: int
    layer_seconds: float  # for one token, with every expert read from the disk
    cached_layer_seconds: float  # with every expert in memory
    prefill_layer_seconds: float  # for the whole prompt
    rates: Rates
    whole_model: Assessment


def bench_synthetic(build: Build, settings: Settings, prompt_tokens: int, decode_tokens: int) -> SyntheticResult:
    """Measures the build's layers, keeps the rates for `fit`, and forecasts the whole model under `settings`."""
    whole, machine, tokenizer = build.footprint.config, this_machine(), ChatTokenizer(DEMO_FOLDER)
    plan_memory(build.footprint, machine, settings)  # It refuses a wrong flag now, and not after the run.
    c, tokens = _few_layers(whole), prompt_tokens + 1 + WARM_UP_TOKENS + decode_tokens
    own = replace(settings, context_length=tokens, mtp="off", draft_kind="auto", prompt_cache="off")
    budget = settings.memory_budget or machine.default_budget  # fixed now, so that both runs get their slots

    @contextmanager
    def timed(checkpoint: Checkpoint, slots: int) -> Iterator[tuple[EngineCore, Timing, Timing]]:
        core = EngineCore(
            ScratchSources(checkpoint, scratch), replace(own, memory_budget=budget, expert_slots=slots), tokenizer
        )
        try:
            reply = ForcedReply(core, tokenizer, prompt_tokens, tokens)
            prefill, _ = reply.generate(1), reply.generate(WARM_UP_TOKENS)
            yield core, prefill, reply.generate(decode_tokens)
        finally:
            core.close()
            core.reader.close()

    with _scratch_for(folder := home_of(build.hub_id)) as scratch:
        layers = RandomLayers(c, build.types, scratch, COPIES)
        cached, streamed = layers.checkpoint(c.experts_per_token), layers.checkpoint(c.experts)
        footprint, cached_slots = measure_footprint(cached), LAYERS * c.experts_per_token
        _require_memory(footprint, cached_slots, machine, own)
        _require_disk(nearest_folder(folder), layers.nbytes)
        log.info("%s: writing %s of random layers.", build.name, format_size(layers.nbytes, decimal=True))
        layers.write()
        disk = read_at_random([scratch.path], DISK_SECONDS)

        log.info("%s: timing them with every expert in memory.", build.name)
        with timed(cached, cached_slots) as (core, _, hits):
            products, attention = time_arithmetic(core.runner.loaded)
            backend = describe_ops(core.runner.loaded.model.ops)
        del core
        _free_memory()
        log.info("%s: timing them with every expert read from the disk.", build.name)
        with timed(streamed, 0) as (core, prefill, misses):
            pass
        del core
        _free_memory()

    # The compute that reads hide is what the two would take one after the other, less what they took together.
    hidden_seconds = hits.seconds + misses.used.bytes_read / disk.bytes_per_second - misses.seconds
    rates = Rates(products, attention, token_bytes(footprint) * decode_tokens / hits.seconds)
    measured = Measured.of(build.footprint, rates, build.name, overlap=min(1.0, hidden_seconds / hits.seconds))
    keep_measured(measured, whole, machine.chip, settings.backend)
    keep_disk_rate(folder, disk)
    drives = DiskRates([disk.bytes_per_second], "measured here")
    return SyntheticResult(
        build,
        platform.platform(),
        backend,
        disk,
        layers.nbytes,
        layer_seconds(footprint, misses) / decode_tokens,
        layer_seconds(footprint, hits) / decode_tokens,
        layer_seconds(footprint, prefill),
        rates,
        assess(build.footprint, machine, settings, drives, measured.compute_for(build.footprint)),
    )


def _few_layers(c: Config) -> Config:
    """MoE layers only, of which every fourth has an indexer, as in the whole model."""
    layers = tuple(range(LAYERS))
    return replace(c, vocab=VOCAB, layers=LAYERS, moe_layers=layers, indexer_layers=layers[::4])


@contextmanager
def _scratch_for(home: Path) -> Iterator[Scratch]:
    """A scratch file on the volume of `home`. A disk's errors, also those inside the block, are put into words."""
    require_volume(home)
    failure, cure = f"Cannot use a scratch file in {nearest_folder(home)}", f"Put that right, or {ELSEWHERE}."
    with reporting(SettingsError, failure, cure), scratch_file(home) as scratch:
        descriptor, mode = open_uncached(scratch.path)
        os.close(descriptor)
        if mode == "buffered":
            raise SettingsError(
                f"Reads in {nearest_folder(home)} always pass through the file cache, so they would time memory "
                f"and not the disk. To measure another volume, {ELSEWHERE}."
            )
        yield scratch


def _require_disk(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes + SPARE_BYTES:
        raise SettingsError(
            f"The random layers take {format_size(nbytes, decimal=True)} while they are timed and 1 GiB must stay "
            f"spare, but {folder} has {format_size(free, decimal=True)} free. Make room, or {ELSEWHERE}."
        )


def _require_memory(footprint: Footprint, slots: int, machine: Machine, settings: Settings) -> None:
    """The run with every expert in memory needs the most."""
    plan = plan_memory(footprint, machine, replace(settings, memory_budget=1 << 40, expert_slots=slots))
    needed = max(plan.planned_bytes, plan.full_prefill.planned_bytes)
    if needed > (limit := settings.memory_budget or machine.default_budget):
        cure = "Raise --memory-budget" if settings.memory_budget else "Quit other programs"
        raise SettingsError(
            "The random layers need {} of memory, but the limit is {}. {}.".format(*format_unequal(needed, limit), cure)
        )
    plan_memory(footprint, machine, settings).require_fit()


def _free_memory() -> None:
    gc.collect()
    mx.clear_cache()
