"""Holds the process to its memory plan."""

import gc
import logging

import mlx.core as mx

from mlxglm.errors import SettingsError
from mlxglm.experts.pool import MemoryPool
from mlxglm.plan.machine import Machine, wiring_advice
from mlxglm.plan.memory import Plan
from mlxglm.sizes import format_unequal
from mlxglm.system.memory import trim_heap

log = logging.getLogger(__name__)


def apply_limits(plan: Plan, machine: Machine) -> None:
    """Call before allocating, so that the weights and the slab are wired from the start."""
    if machine.free_bytes is not None and plan.planned_bytes > machine.free_bytes:
        log.warning(
            "The plan takes %s and only %s is free. Quit other programs or lower --memory-budget, or it may swap.",
            *format_unequal(plan.planned_bytes, machine.free_bytes),
        )
    if machine.working_set_bytes is None or not plan.settings.wire:
        return
    if advice := wiring_advice(machine, plan.planned_bytes):
        log.warning("%s", advice)
    # The limit is a ceiling for the whole process, which may hold other models: it reserves nothing.
    mx.set_wired_limit(machine.working_set_bytes)


def release_memory(plan: Plan, machine: Machine) -> None:
    """Gives the system what a model that was dropped has left behind, and unwires the rest."""
    mx.synchronize()  # Metal holds on to the buffers of its last launches a moment longer.
    gc.collect()
    mx.clear_cache()
    if machine.working_set_bytes is not None and plan.settings.wire:
        mx.set_wired_limit(0)
    trim_heap()


def fit_to_free_memory(pool: MemoryPool, machine: Machine) -> None:
    """Before a reload, takes what other programs have claimed meanwhile out of the expert cache, and not the context.

    Raises SettingsError if not even the weights fit. A budget that the user gave is taken as it is, as at the start.
    """
    if (plan := pool.plan).settings.memory_budget is not None or machine.free_bytes is None:
        return
    slab_bytes = sum(block.nbytes for block in plan.blocks)
    if (least := plan.planned_bytes - slab_bytes + plan.working_bytes) > machine.free_bytes:
        needed, free = format_unequal(least, machine.free_bytes)
        raise SettingsError(f"It needs {needed}, and only {free} is free. Quit other programs.")
    if (excess := plan.planned_bytes - machine.default_budget) > 0:
        pool.cap_slab(slab_bytes - excess)
