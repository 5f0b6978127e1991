import json
from dataclasses import replace
from itertools import starmap
from operator import mul

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxglm.errors import SettingsError
from mlxglm.formats.config import GLM_5_2, parse_config
from mlxglm.measure.disk_speed import measure_disk
from mlxglm.plan.builds import published_builds
from mlxglm.plan.costs import table_rows
from mlxglm.plan.footprint import Family, recommended_footprint
from mlxglm.plan.forecast import forecast_speed
from mlxglm.plan.machine import Machine, mac_with
from mlxglm.plan.memory import plan_memory, plan_worker
from mlxglm.plan.slots import divide_slots
from mlxglm.settings import Settings
from mlxglm.sizes import GIB, MIB, parse_size
from tests.paths import FIXTURES

G64 = recommended_footprint()
PER_ROW = replace(G64, main=Family(10_592_313_856, 363_174_297_600, (19_005_440,) * 75), indexer_bytes=0)


def test_the_offline_footprint_has_the_published_sizes():
    assert parse_config(json.loads((FIXTURES / "glm-5.2-config.json").read_text())) == GLM_5_2
    assert (G64.main.unrouted_bytes, G64.mtp.unrouted_bytes) == (11_595_965_440, 284_972_288)
    assert (G64.total_bytes - G64.indexer_bytes, G64.indexer_bytes) == (429_241_448_704, 197_183_616)


def test_mlx_buns_preset_leaves_over_550_slots():
    settings = Settings(memory_budget=25 * GIB, context_length=4096, mtp="on", prompt_cache="disk", attention="dense")
    plan = plan_memory(PER_ROW, mac_with(32 * GIB), settings)
    assert plan.fits
    assert plan.expert_slots >= 550
    assert [plan.full_context.items[name] for name in ("kv", "mtp_kv")] == [4096 * 78 * 576 * 2, 4096 * 576 * 2]
    assert plan.items["kv"] == 512 * 78 * 576 * 2


@given(
    gib=st.integers(8, 512),
    context=st.none() | st.integers(2, 1 << 20),
    batch=st.sampled_from([1, 2, 8]),
    mtp=st.sampled_from(["auto", "on", "off"]),
    prompt_cache=st.sampled_from(["disk", "memory", "off"]),
)
def test_a_plan_spends_its_budget_and_no_more(gib, context, batch, mtp, prompt_cache):
    settings = Settings(context_length=context, batch=batch, mtp=mtp, prompt_cache=prompt_cache)
    machine = mac_with(gib * GIB)
    plan = plan_memory(G64, machine, settings)
    assert plan.fits == (plan.context_length <= plan.max_context_length)
    assert plan.fits == all(
        d.planned_bytes <= plan.limit_bytes for d in (plan.short, plan.full_context, plan.full_prefill)
    )
    assert plan.limit_bytes - plan.items["runtime_reserve"] <= 0.95 * machine.working_set_bytes
    if plan.fits and plan.expert_slots < 19200:
        assert plan.limit_bytes - plan.planned_bytes < 4 * G64.main.slot_bytes
    if 0 < plan.max_context_length < 1 << 20:
        assert not plan_memory(G64, machine, replace(settings, context_length=plan.max_context_length + 1)).fits


@pytest.mark.parametrize(("budget", "context"), [(13, 4096), (16, 16384), (20, 65536), (26, 131072), (400, 131072)])
def test_the_default_context_is_the_largest_that_fits(budget, context):
    plan = plan_memory(G64, mac_with(512 * GIB), Settings(memory_budget=budget * GIB, mtp="on"))
    assert plan.context_length == context == min(131072, 1 << plan.max_context_length.bit_length() - 1)


@pytest.mark.parametrize(("gib", "slots", "context"), [(32, 380, 65536), (128, 3750, 131072)])
def test_neither_the_context_nor_the_seats_cost_a_short_conversation_any_slot(gib, slots, context):
    plan, other = (
        plan_memory(G64, mac_with(gib * GIB), Settings(prompt_cache="disk", **settings))
        for settings in ({"batch": 128}, {"context_length": 4096})
    )
    assert (plan.fits, plan.context_length) == (True, context)
    assert other.expert_slots == plan.expert_slots >= slots
    assert plan.expert_slots > plan.full_context.expert_slots > plan.full_prefill.expert_slots


@pytest.mark.parametrize(("ceiling", "slots"), [(0, 0), (100, 100), (19200, None)])
def test_expert_slots_is_a_ceiling(ceiling, slots):
    plan, most = (plan_memory(G64, mac_with(32 * GIB), Settings(expert_slots=n)) for n in (ceiling, None))
    assert (plan.fits, plan.expert_slots) == (True, most.expert_slots if slots is None else slots)


def test_blocks_are_small_and_any_leading_part_keeps_each_sizes_share():
    family = Family(G64.main.unrouted_bytes, 0, (10 * MIB,) * 50 + (15 * MIB,) * 25)
    blocks = plan_memory(replace(G64, main=family), mac_with(64 * GIB), Settings()).blocks
    assert max(block.nbytes for block in blocks) <= 256 * MIB
    for end in range(len(blocks)):
        small, large = (sum(b.slots for b in blocks[:end] if b[::3] == (size * MIB, False)) for size in (10, 15))
        assert abs(small / 2 - large) <= 17


@given(tokens=st.integers(1, 1 << 20), spare=st.integers(0, 1 << 20))
def test_a_kv_cache_grows_in_steps_that_waste_little(tokens, spare):
    rows = table_rows(tokens, tokens + spare)
    assert tokens <= rows <= tokens + min(spare, 4096, max(256, tokens // 2))
    assert table_rows(rows, tokens + spare) == rows <= table_rows(tokens + 1, tokens + spare + 1)


def test_the_default_budget_respects_what_is_free_now():
    plan = plan_memory(G64, Machine(64 * GIB, 10 * GIB, 48 * GIB), Settings())
    assert plan.limit_bytes == 9 * GIB
    assert "Other programs" in plan.problem


@pytest.mark.parametrize(
    ("machine", "backend", "is_cpu"),
    [
        (Machine(32 * GIB), "auto", True),
        (Machine(32 * GIB), "reference", False),
        (mac_with(32 * GIB), "auto", False),
    ],
)
def test_the_cpu_back_end_gives_smaller_overheads_to_the_experts(machine, backend, is_cpu):
    small = replace(G64, config=replace(GLM_5_2, vocab=GLM_5_2.vocab // 4, experts=32))
    whole, part = (plan_memory(f, machine, Settings(20 * GIB, 512, backend=backend)) for f in (G64, small))
    assert whole.items["allocator_cache"] == (128 if is_cpu else 512) * MIB
    assert [plan.items["runtime_reserve"] for plan in (whole, part)] == [512 * MIB, (320 if is_cpu else 512) * MIB]
    assert whole.limit_bytes - whole.planned_bytes < 4 * G64.main.slot_bytes


def test_a_tight_plan_gives_up_the_mtp_head_and_keeps_the_whole_buffer_cache():
    footprint = next(build.footprint for build in published_builds() if build.name == "UD-IQ2_M")
    plan = plan_memory(footprint, mac_with(24 * GIB), Settings())
    assert (plan.fits, plan.mtp, plan.items["allocator_cache"]) == (True, False, 512 * MIB)


def test_auto_gives_up_mtp_to_fit():
    plan = plan_memory(G64, mac_with(32 * GIB), Settings(memory_budget=int(12.3 * GIB)))
    assert (plan.fits, plan.mtp) == (True, False)


@pytest.mark.parametrize(
    ("settings", "cures"),
    [
        (Settings(context_length=131072), ("--context-length 65536", "--memory-budget 25GiB")),
        (Settings(memory_budget=40 * GIB), ("no --memory-budget",)),
        (
            Settings(context_length=65536, kv_dtype="float32"),
            ("--context-length 32768", "--kv-dtype float16", "--memory-budget 25GiB"),
        ),
    ],
)
def test_a_refusal_names_flags_that_fit(settings, cures):
    plan = plan_memory(G64, mac_with(32 * GIB), settings)
    assert plan.cures == cures
    with pytest.raises(SettingsError, match=cures[0]):
        plan.require_fit()


@given(sizes=st.lists(st.sampled_from([11, 13, 15]), min_size=1, max_size=80).map(tuple), slots=st.integers(0, 20000))
def test_each_size_of_slot_gets_its_layers_share(sizes, slots):
    counts, more = divide_slots(sizes, slots), divide_slots(sizes, slots + 1)
    assert sum(counts.values()) == slots
    assert all(abs(count - slots * sizes.count(size) / len(sizes)) < 1 for size, count in counts.items())
    assert sum(starmap(mul, counts.items())) < sum(starmap(mul, more.items()))


def test_the_published_builds_have_their_sizes_and_smaller_is_faster():
    builds, machine = published_builds(), mac_with(64 * GIB)
    assert all(abs(build.footprint.total_bytes - build.download_bytes) < 1e5 for build in builds)
    gigabytes = [round(build.download_bytes / 1e9) for build in builds]
    assert gigabytes == [211, 217, 228, 238, 239, 254, 282, 299, 343, 365, 429, 467]
    speeds = [
        forecast_speed(
            b.footprint, plan_memory(b.footprint, machine, Settings()).expert_slots, [5e9]
        ).tokens_per_second.high
        for b in builds
        if b.name.startswith("UD-")
    ]
    assert speeds == sorted(speeds, reverse=True)


def test_a_worker_gives_nearly_all_its_memory_to_its_share():
    assert plan_worker(G64, mac_with(64 * GIB), Settings(macs=2)).items["expert_slab"] > 0.98 * 0.95 * 48 * GIB
    assert plan_worker(G64, mac_with(512 * GIB), Settings(macs=2)).expert_slots == 9600


@pytest.mark.parametrize(
    ("text", "gib"), [("25GiB", 25), ("25G", 25), ("25 gb", 25), ("25.5GB", 25.5), (" 512m ", 0.5), (str(GIB), 1)]
)
def test_sizes(text, gib):
    assert parse_size(text, "--ram") == gib * GIB


@pytest.mark.parametrize("text", ["", "25", "-1G", "0GB", "lots", "1e9G", "nan", "25,5GB", "9" * 400 + "G"])
def test_bad_sizes(text):
    with pytest.raises(SettingsError, match="--ram must be a size"):
        parse_size(text, "--ram")


def test_the_forecast_grows_with_bandwidth():
    one, two_drives, two_macs = (
        forecast_speed(G64, *arguments) for arguments in ((300, [5e9]), (300, [5e9, 5e9]), (1100, [5e9], 2))
    )
    assert 1.7 < two_drives.tokens_per_second.high / one.tokens_per_second.high < 2
    assert 1.4 < two_macs.tokens_per_second.high / one.tokens_per_second.high < 2
    times = list(one.first_token_seconds.values())
    assert times == sorted(times)
    assert times[1].low == pytest.approx(G64.main.expert_bytes / 5e9, rel=0.02)


def test_measuring_a_disk_leaves_nothing_behind(tmp_path):
    assert measure_disk(tmp_path / "not" / "yet", seconds=0.01).bytes_per_second > 0
    assert not list(tmp_path.iterdir())


def test_a_plan_that_barely_fails_shows_two_different_sizes():
    mac, settings = mac_with(32 * GIB), Settings(memory_budget=GIB, context_length=512, mtp="off")
    needed = plan_memory(G64, mac, settings).needed_bytes
    problem = plan_memory(G64, mac, replace(settings, memory_budget=needed - 1)).problem
    assert problem == f"The plan needs {needed:,} bytes, but the limit is {needed - 1:,} bytes."
