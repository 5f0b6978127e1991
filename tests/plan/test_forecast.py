import itertools
import json
import math

import pytest

from mlxglm.cli.printing import format_speeds
from mlxglm.formats.config import GLM_5_2
from mlxglm.measure.fit import DiskRates, assess
from mlxglm.plan.builds import published_builds
from mlxglm.plan.compute import estimated_compute
from mlxglm.plan.forecast import _most_misses, forecast_speed
from mlxglm.plan.machine import Machine, mac_with
from mlxglm.plan.memory import plan_memory
from mlxglm.settings import Settings
from mlxglm.sizes import GIB
from tests.paths import ROOT
from tests.plan.test_memory import G64, PER_ROW

BUILDS = {build.name: build.footprint for build in published_builds()} | {"per-row": PER_ROW}
ALL_SLOTS, EXPERT_BYTES = 19_200, 21_233_664
TOKEN_BYTES = 11_595_965_440 - 952_202_240 + 600 * EXPERT_BYTES  # of g64: all but the embedding, and 600 experts


def token_seconds(slots, rate, chip):
    """At the fast and at the slow end."""
    speeds = forecast_speed(G64, slots, [rate], compute=estimated_compute(chip)).tokens_per_second
    return 1 / speeds.high, 1 / speeds.low


@pytest.mark.parametrize(("chip", "most", "least"), [("M1", 68, 68), ("M4 Max", 546, 410), ("M3 Ultra", 819, 819)])
def test_without_reads_a_token_takes_its_bytes_over_the_bandwidth_and_its_waits(chip, most, least):
    fast = TOKEN_BYTES / (0.7e9 * most) + 76 * 0.00025 + 75 * 0.00015
    slow = TOKEN_BYTES / (0.35e9 * least) + 76 * 0.00034 + 75 * 0.00043
    assert token_seconds(ALL_SLOTS, 5e9, chip) == pytest.approx((fast, slow))


def test_reads_hide_the_shared_expert_and_the_hits_but_no_more_than_they_last():
    (alone, _), expert_seconds = token_seconds(ALL_SLOTS, 5e9, "M1 Max"), EXPERT_BYTES / (0.7 * 400e9)
    hits = 0.525 * 600  # with 32 slots for each layer
    reads = (600 - hits) * EXPERT_BYTES / 5e9
    assert token_seconds(32 * 75, 5e9, "M1 Max")[0] == pytest.approx(alone + reads - (75 + hits) * expert_seconds)
    assert token_seconds(32 * 75, 1e12, "M1 Max")[0] == pytest.approx(alone)


def test_only_mlxs_own_products_gain_from_the_m5s_accelerators():
    def seconds(build, chip):
        outlook = assess(BUILDS[build], mac_with(512 * GIB, chip), Settings(), DiskRates([1e12], ""))
        return outlook.forecast.first_token_seconds[2000].low

    assert seconds("g64", "M5 Max") < 0.7 * seconds("g64", "M4 Max")
    assert seconds("UD-IQ2_M", "M5 Max") == pytest.approx(seconds("UD-IQ2_M", "M4 Max"))


def test_a_bench_record_of_format_1_replaces_the_estimate_with_its_waits(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    record = {"version": 1, "chip": "Apple M2", "products": 3e12, "attention": 1e12, "token_bytes": TOKEN_BYTES / 0.2}
    (tmp_path / f"speed-auto-{GLM_5_2.hidden}x{GLM_5_2.expert_width}.json").write_text(json.dumps(record))
    machine = Machine(64 * GIB, 60 * GIB, 48 * GIB, "Apple M2")
    forecast = assess(G64, machine, Settings(expert_slots=0), DiskRates([5e9], "")).forecast
    reads = 600 * EXPERT_BYTES / 5e9
    assert forecast.tokens_per_second == pytest.approx((1 / (reads / 0.85 + 0.2 / 0.7), 1 / (reads + 0.2)))


@pytest.mark.parametrize(
    ("chip", "gib", "gbps", "build", "budget", "slots"),
    [
        ("M1 Max", 32, 4.9, "per-row", 25 * GIB, None),
        ("M6", 32, 6.5, "g64", None, 75),
        ("M4 Pro", 48, 6.6, "per-row", 38 * 10**9, None),
        ("M5 Pro", 64, 7, "UD-Q2_K_XL", None, None),
        ("M1 Ultra", 128, 6.9, "per-row", 105 * 10**9, None),
        ("M5 Max", 128, 13, "per-row", 98 * 10**9, None),
        ("M5 Max", 128, 13, "per-row", 101 * 10**9, None),
        ("M5 Max", 128, 13, "g64", 98 * 10**9, None),
        ("M5 Max", 128, 13, "IQ2_XXS", None, 6724),
    ],
)
def test_the_manual_sets_todays_forecast_beside_the_published_runs(chip, gib, gbps, build, budget, slots):
    attention = "auto" if BUILDS[build].indexer_bytes else "dense"
    settings = Settings(memory_budget=budget, context_length=4096, mtp="off", attention=attention)
    slots = slots or plan_memory(BUILDS[build], mac_with(gib * GIB), settings).expert_slots
    forecast = forecast_speed(BUILDS[build], slots, [gbps * 1e9], compute=estimated_compute(chip))
    lines = (ROOT / "docs" / "memory-and-speed.md").read_text("utf-8").splitlines()
    rows = [line for line in lines if line.startswith(f"| {chip}, {gib} GB | {gbps} |")]
    assert f"| {format_speeds(forecast.tokens_per_second)} |" in "\n".join(rows)


@pytest.mark.parametrize(("experts", "macs", "miss_rate"), [(8, 1, 0.3), (4, 3, 0.6), (6, 2, 1.0), (8, 2, 0.0)])
def test_the_busiest_macs_misses_are_the_mean_over_every_way_that_they_can_fall(experts, macs, miss_rate):
    chances = [miss_rate / macs] * macs + [1 - miss_rate]  # The last is a hit.
    ways = itertools.product(range(macs + 1), repeat=experts)
    mean = sum(math.prod(chances[place] for place in way) * max(map(way.count, range(macs))) for way in ways)
    assert _most_misses(experts, miss_rate / macs, macs) == pytest.approx(mean)
