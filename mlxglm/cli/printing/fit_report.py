"""What `mlxglm fit` prints."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from mlxglm.cli.printing import console, format_speeds
from mlxglm.measure.fit import Assessment, DiskRates
from mlxglm.plan.context import indexer_note
from mlxglm.plan.footprint import Footprint
from mlxglm.plan.forecast import PROMPT_LENGTHS, SKIPPING_SOURCE, Range, reads_skipped
from mlxglm.plan.machine import wiring_advice
from mlxglm.sizes import GIB, format_durations, format_size

LABELS = {
    "resident_weights": "Resident weights",
    "expert_slab": "Expert slab",
    "mtp_expert_slab": "MTP expert slab",
    "kv": "KV cache, with indexer keys",
    "mtp_kv": "MTP KV cache",
    "prefill": "Prefill",
    "prefix_cache": "Prompt cache writes",
    "allocator_cache": "MLX allocator cache",
    "runtime_reserve": "Runtime reserve",
}


def as_json(name: str, drives: DiskRates, assessment: Assessment, others: Sequence[Assessment]) -> dict[str, Any]:
    mtp = (footprint := assessment.plan.footprint).mtp
    sizes = {
        "total_bytes": footprint.total_bytes,
        "unrouted_bytes": footprint.main.unrouted_bytes,
        "expert_bytes": footprint.main.expert_bytes,
        "mtp_unrouted_bytes": mtp.unrouted_bytes if mtp else 0,
        "mtp_expert_bytes": mtp.expert_bytes if mtp else 0,
        "indexer_bytes": footprint.indexer_bytes,
        "embedding_bytes": footprint.embedding_bytes,
    }
    result = {
        "model": name,
        **assessment_json(assessment),
        "checkpoint": sizes,
        "ssd_gbps": [r / 1e9 for r in drives.rates],
    }
    if threshold := assessment.plan.settings.skip_below:
        share = reads_skipped(threshold, footprint.config.experts_per_token)
        result["skipping"] = {"skip_below": threshold, "reads_skipped": share, "source": SKIPPING_SOURCE}
    return result | ({"skus": [assessment_json(other) for other in others]} if others else {})


def assessment_json(assessment: Assessment) -> dict[str, Any]:
    plan, forecast, full = assessment.plan, assessment.forecast, assessment.full_context_forecast
    fields = ("fits", "problem", "cures", "limit_bytes", "planned_bytes", "items", "expert_slots", "working_slots")
    return {
        **{name: getattr(plan, name) for name in (*fields, "context_length", "max_context_length", "batch", "mtp")},
        "ram_bytes": assessment.machine.ram_bytes,
        "compute": assessment.compute.origin,
        "forecast": forecast
        and {
            "hit_rate": forecast.hit_rate,
            "tokens_per_second": forecast.tokens_per_second,
            "first_token_seconds": forecast.first_token_seconds,
        },
        "full_context": {
            **plan.full_context._asdict(),
            "forecast": full and {"hit_rate": full.hit_rate, "tokens_per_second": full.tokens_per_second},
        },
    }


def show(name: str, drives: DiskRates, assessment: Assessment, others: Sequence[Assessment]) -> None:
    machine, plan, forecast = assessment.machine, assessment.plan, assessment.forecast
    footprint, where = plan.footprint, "this machine" if machine.free_bytes is not None else "an idle Mac"
    console.print(f"{name}: {footprint.total_bytes / 1e9:,.2f} GB on disk")
    console.print(f"On {where} with {machine.ram_bytes / GIB:.0f} GB of memory:")
    console.print(_plan_table(assessment), soft_wrap=False)
    if plan.fits:
        console.print("FITS", style="bold green", end="")
        console.print(f", with a context of {plan.context_length:,} tokens and {'the' if plan.mtp else 'no'} MTP head.")
    else:
        console.print("DOES NOT FIT. ", style="bold red", end="")
        console.print(f"{plan.problem}\n{plan.advice}")
    if plan.max_context_length:
        console.print(f"The largest safe context is {plan.max_context_length:,} tokens, with few or no experts cached.")
    for note in _notes(footprint, assessment):
        console.print(note)

    disks = f"{' + '.join(f'{rate / 1e9:.2g}' for rate in drives.rates)} GB/s of SSD ({drives.origin})"
    if forecast:
        macs, slots = plan.settings.macs, assessment.all_slots
        several = f" on each of {macs} Macs, with {slots:,} slots in all" if macs > 1 else ""
        console.print(f"\nForecast, not a measurement, for {disks}{several}:")
        for label, each in (("a short conversation", forecast), ("a full context", assessment.full_context_forecast)):
            assert each
            hits = f"{each.hit_rate.low:.0%} to {each.hit_rate.high:.0%} of experts found in memory"
            console.print(f"  {f'Decoding in {label}':<38}{format_speeds(each.tokens_per_second)} tok/s ({hits})")
        for tokens, seconds in forecast.first_token_seconds.items():
            console.print(f"  {f'First token of a {tokens:,}-token prompt':<38}{format_durations(seconds)}")
        console.print(f"Compute is {assessment.compute.origin}.")
        if threshold := plan.settings.skip_below:
            console.print(
                f"Every decoding speed here assumes that --skip-below {threshold:g} saves "
                f"{reads_skipped(threshold, footprint.config.experts_per_token):.0%} of the reads, {SKIPPING_SOURCE}. "
                "Skipping makes answers worse: `mlxglm eval` measures how much."
            )
        if forecast.tokens_per_second.high < 1:
            reply = Range(300 / forecast.tokens_per_second.high, 300 / forecast.tokens_per_second.low)
            console.print(
                f"That is slow: a 300-token answer takes {format_durations(reply)}. It suits work that can wait."
            )
    if others:
        console.print(f"\nOther Macs, at their default budgets. Speeds are a forecast for {disks}.")
        console.print(_sku_table(others), soft_wrap=False)


def _plan_table(assessment: Assessment) -> Table:
    plan = assessment.plan
    divisions = plan.short, plan.full_context, plan.full_prefill
    table = Table("", "Short chat", "Full context", "Reading it", box=box.SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for item, label in LABELS.items():
        table.add_row(label, *(format_size(each.items[item]) for each in divisions))
    table.add_section()
    table.add_row("Process plan", *(format_size(each.planned_bytes) for each in divisions))
    table.add_row("Limit", *[format_size(plan.limit_bytes)] * len(divisions))
    ram_bytes = assessment.machine.ram_bytes
    table.add_row("Headroom for macOS", *(format_size(ram_bytes - each.planned_bytes) for each in divisions))
    table.add_row("Expert cache slots", *(f"{each.expert_slots:,}" for each in divisions))
    return table


def _notes(footprint: Footprint, assessment: Assessment) -> list[str]:
    advice = wiring_advice(assessment.machine, assessment.plan.planned_bytes) if assessment.plan.fits else None
    notes = [advice] if advice else []
    if note := indexer_note(footprint, assessment.plan.settings, footprint.config.max_positions):
        notes.append(note.strip())
    if footprint.mtp_is_broken:
        notes.append("This checkpoint's MTP layer is the broken int4 one, and is not used.")
    if footprint.gaps.mtp_types:
        notes.append(f"This checkpoint {footprint.gaps.why_no_mtp}, so that layer is not used.")
    return notes


def _sku_table(assessments: Sequence[Assessment]) -> Table:
    tokens = PROMPT_LENGTHS[1]
    table = Table("Memory", "Fits", "Slots", "Context", "tok/s", f"{tokens:,}-token prompt", box=box.SIMPLE_HEAD)
    for machine, plan, slots, forecast, *_ in assessments:
        memory = f"{machine.ram_bytes // GIB} GB"
        if forecast:
            first_token = format_durations(forecast.first_token_seconds[tokens])
            speeds = format_speeds(forecast.tokens_per_second)
            table.add_row(memory, "yes", f"{slots:,}", f"{plan.context_length:,}", speeds, first_token)
        else:
            table.add_row(memory, "no")
    return table
