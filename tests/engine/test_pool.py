"""The memory pool, under the real engine, with a budget so small that everything competes for it."""

import random
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlxglm
from mlxglm.engine.core import EngineCore
from mlxglm.engine.request import Request, Sampling
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import PoolFullError
from mlxglm.experts.pool import QUIET_PASSES
from mlxglm.experts.reader import Load
from mlxglm.formats.opening import open_checkpoint
from mlxglm.loading.build import load_model
from mlxglm.model.cache import KVCache
from mlxglm.plan import costs, memory, slots
from mlxglm.plan.footprint import measure_footprint
from mlxglm.plan.machine import this_machine
from mlxglm.prompt_cache.memory import MemoryTier
from mlxglm.settings import Settings
from tests.engines import engine_of, run, tokenizer
from tests.expected import arrays, feed
from tests.experts.slots import held_slots
from tests.paths import CHECKPOINTS

CONTEXT, SHORT = 320, 16
IDS = arrays("mini-g64")["long_ids"].tolist()


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Scales blocks, growth and the short conversation down to the tiny model."""
    monkeypatch.setattr(slots, "BLOCK_BYTES", 128 << 10)
    monkeypatch.setattr(costs, "LEAST_STEP_ROWS", 16)
    for module in (costs, memory):
        monkeypatch.setattr(module, "SHORT_TOKENS", SHORT)
    monkeypatch.setattr("mlxglm.engine.scheduler.GROWTH_TOKENS", 0)
    for module in ("scheduler", "speculative.proposer"):
        monkeypatch.setattr(f"mlxglm.engine.{module}.DECODE_ROWS", 24)
        monkeypatch.setattr(f"mlxglm.engine.{module}.MAX_LOOKUP_TOKENS", 3)


def tight(fixture="mini-g64", spare=400 << 10, **settings):
    """Settings whose budget is `spare` more than one request at the full context needs."""
    settings = Settings(**{"context_length": CONTEXT, "kv_dtype": "float32", "mtp": "on"} | settings)
    plan = memory.plan_memory(measure_footprint(open_checkpoint(CHECKPOINTS[fixture])), this_machine(), settings)
    return replace(settings, memory_budget=plan.needed_bytes + spare)


def assert_sound(stores, pool):
    """Each slot has one owner, and each cached expert's slot holds that expert's bytes."""
    held = [slot for store in stores for slot in held_slots(store)]
    assert sorted(map(id, held)) == sorted(id(slot) for block in pool.slab._held for slot in block)
    assert sum(len(slot.memory) for slot in held) == pool.slab.nbytes
    for store in stores:
        for each in store.classes.values():
            assert set(each.ready) == each.policy._kept
            for key, slot in each.ready.items():
                for read in store.layouts[key // store.experts][key % store.experts].reads:
                    start, first = read.at + read.lead - read.shift, read.offset + read.lead
                    assert slot.memory[start : start + read.used] == file_bytes(read.path)[first : first + read.used]


def file_bytes(path, files={}):  # noqa: B006
    if path not in files:
        files[path] = np.fromfile(path, np.uint8).tobytes()
    return files[path]


def real_bytes(core):
    """What the KV tables and the slab's arrays take, with the pool's allowance for passes."""
    caches = {context.cache for context in core.runner._contexts.values()}
    caches |= set(core.prompt_cache.memory._prefixes) if core.prompt_cache else set()
    tables = sum(table.nbytes for cache in caches for table in cache.tables.values())
    slab = sum(slot.words.nbytes for store in core.runner.loaded.stores for slot in held_slots(store))
    return tables + slab + core.pool.division()["prefill"]


MIXES = [
    ("mini-g64", {"prompt_cache": "disk"}),
    ("mini-g64", {"prompt_cache": "memory", "throughput": True}),
    ("mini-gguf", {"prompt_cache": "off", "mtp": "off"}),
]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 18))])
def test_random_traffic_stays_in_the_budget_keeps_slots_sound_and_starves_nobody(seed, tmp_path):
    rng, (fixture, options) = random.Random(seed), MIXES[seed % len(MIXES)]
    settings = tight(
        fixture,
        spare=(1600 if fixture == "mini-g64" else 2500) << 10,
        context_length=80,
        batch=8,
        cache_dir=tmp_path,
        **options,
    )
    core, sequences = EngineCore(CHECKPOINTS[fixture], settings, tokenizer()), []
    for _ in range(20_000):
        while len(sequences) < 6 or (len(sequences) < 11 and rng.random() < 0.2):
            is_first = len(sequences) < 6  # These start small, and together outgrow the pool.
            earlier = rng.choice(sequences).token_ids if not is_first and rng.random() < 0.5 else []
            fresh = rng.choices(range(2000), k=3 if is_first else rng.choice([2, 8, 20, 60]))
            prompt = (earlier[: rng.randint(0, 2 * len(earlier))] + fresh)[:70]
            request = Request(
                prompt, 70 if is_first else rng.choice([2, 10, 30]), Sampling(0.8, seed=rng.getrandbits(32))
            )
            sequences.append(Sequence(len(sequences), request, 80, tokenizer()))
            core.scheduler.add(sequences[-1])
        if rng.random() < 0.01:
            rng.choice(sequences[5:]).cancel()
        core.step()
        assert real_bytes(core) <= sum(core.pool.division().values()) == core.plan.pool_bytes
        assert_sound(core.runner.loaded.stores, core.pool)
        if len(sequences) == 11 and all(sequence.finished for sequence in sequences):
            break
    if options["prompt_cache"] == "memory":  # Caches that no disk has may keep more room than so small a slab.
        core.prompt_cache.memory.clear()
    core.scheduler.add(last := Sequence(11, Request([1], SHORT - 1), 80, tokenizer()))
    while not last.finished:
        core.step()
    core.close()
    assert {sequence.finish_reason for sequence in sequences} <= {"length", "cancelled"}
    assert min(core.pool.slab.freed, core.pool.slab.allocated - len(core.plan.blocks)) > 0
    assert sequences[0].stats.preemptions == 0 < core.totals.preemptions
    disturbed = sorted(sequences, key=lambda s: (-s.stats.preemptions, -s.stats.cached_tokens))[:2]
    with engine_of(fixture, mtp="off") as roomy:
        for sequence in disturbed:
            assert run(roomy, replace(sequence.request, max_tokens=len(sequence.log))).sequence.log == sequence.log


def test_a_long_prompt_borrows_blocks_once_and_the_best_experts_stay(monkeypatch):
    monkeypatch.setattr(costs.Costs, "cached_bytes", lambda *_: 0)  # which would take the whole of so small a slab
    model = load_model(CHECKPOINTS["mini-g64"], tight(mtp="off", spare=1 << 20)).model
    slab, store = model.pool.slab, model.stack.experts
    feed(model, IDS[300:316], 1)
    scores, whole = store.largest.policy._scores.reshape(-1).copy(), slab.expert_slots
    before = set(store.largest.ready)
    assert (len(before), slab.freed) == (whole, 0)

    sweep = model.begin([(model.make_cache(), IDS[:300])])
    kept, freed = set(store.largest.ready), slab.freed
    assert 0 < len(kept) == slab.expert_slots < whole
    assert min(scores[list(kept)]) * 1.5 >= max(scores[list(before - kept)])  # 1.5 is the most that urgency adds.
    assert_sound([store], model.pool)
    sweep.finish()
    del sweep
    feed(model, IDS[:QUIET_PASSES], 1)
    assert (slab.expert_slots, slab.freed) == (whole, freed)


def test_a_long_pass_gets_a_larger_buffer_cache_out_of_the_slab_until_it_ends(monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "set_cache_limit", limits.append)
    loaded = load_model(CHECKPOINTS["mini-g64"], tight(mtp="off", spare=1 << 20))
    model, usual = loaded.model, loaded.plan.items["allocator_cache"]
    sweep, planned = model.begin([(model.make_cache(), IDS[:CONTEXT])]), loaded.plan.full_prefill
    assert limits[0] == usual < limits[-1] == planned.items["allocator_cache"]
    assert model.pool.slab.nbytes == planned.items["expert_slab"] >= loaded.plan.working_bytes
    del sweep
    feed(model, IDS[:1])
    assert limits[-1] == usual


def test_steady_decoding_and_short_turns_resize_nothing(tmp_path):
    settings = tight(prompt_cache="disk", cache_dir=tmp_path, mtp="off")
    with engine_of(**vars(settings)) as engine:
        for first in range(0, 60, 20):
            run(engine, Request(IDS[first : first + 4], SHORT - 4))
        assert (engine.pool.slab.freed, engine.pool.slab.allocated) == (0, len(engine.plan.blocks))


def test_a_freed_block_returns_its_memory():
    model = load_model(CHECKPOINTS["mini-g64"], tight()).model
    feed(model, IDS[:5], 1)
    slab, before = model.pool.slab, mx.get_active_memory()
    lendable = slab.nbytes - slab.least_bytes
    slab.shrink(0)
    assert before - mx.get_active_memory() >= lendable > 0


def test_a_block_with_a_stalled_read_counts_until_the_read_ends_and_its_slot_is_never_reused():
    model = load_model(CHECKPOINTS["mini-g64"], tight(mtp="off")).model
    slab, store = model.pool.slab, model.stack.experts
    slot, whole = store.largest.free.pop(), slab.nbytes
    store.abandoned[load := Load(store.layouts[1][0], slot.memory, None)] = slot
    slab.shrink(whole - 1)
    assert (slab.freed, slab.nbytes < whole) == (2, True)
    stranded, load.finished = slab.nbytes, True
    assert slab.nbytes < stranded
    feed(model, IDS[:3])
    assert_sound([store], model.pool)


@pytest.mark.parametrize("mtp", ["on", "off"])
def test_the_next_turn_takes_over_a_full_context_and_a_side_request_does_not(mtp):
    with engine_of(**vars(tight(prompt_cache="memory", mtp=mtp))) as engine:
        first = run(engine, Request(IDS[:280], 5)).sequence
        assert run(engine, Request(IDS[:8] + IDS[400:404], 2)).stats.cached_tokens == 8 - (mtp == "on")
        assert run(engine, Request([*first.token_ids, *IDS[:20]], 5)).stats.cached_tokens == 284
        assert run(engine, Request(IDS[100:400], 2)).reason == "length"  # It needs the idle cache's room.


@pytest.mark.parametrize("tier", ["disk", "memory"])
def test_side_requests_of_every_kind_leave_a_conversation_that_fills_the_pool(tier, tmp_path):
    with engine_of(**vars(tight(prompt_cache=tier, cache_dir=tmp_path, mtp="off"))) as engine:
        first = run(engine, Request(IDS[:280], 5)).sequence
        unrelated, same_system_prompt, fork = IDS[400:420], IDS[:40] + IDS[420:430], first.token_ids + IDS[430:435]
        for side in (unrelated, same_system_prompt, fork):
            assert run(engine, Request(side, 2)).reason == "length"
        assert run(engine, Request([*first.token_ids, *IDS[:20]], 2)).stats.cached_tokens >= 284


def test_paused_prefills_that_wait_for_their_turn_give_way_to_a_running_one():
    model = load_model(CHECKPOINTS["mini-g64"], tight(mtp="off", spare=0)).model
    tier = model.pool.idle_caches = MemoryTier(model.pool, 0, lambda nbytes: False)
    first, second = (tier.start([token], KVCache(mx.float32, model.pool, 1)) for token in (1, 2))
    for cache in (first, second):
        tier.pause(cache, "entry", CONTEXT * 3, 0.5)
    model.pool.lease("pass", CONTEXT)
    assert [tier.take_paused(cache) for cache in (first, second)] == ["entry", None]


def test_under_mlx_lm_caches_borrow_from_the_slab_and_the_budget_is_a_ceiling():
    settings = tight(mtp="off")
    options = {name: getattr(settings, name) for name in ("memory_budget", "context_length", "kv_dtype")}
    model, _ = mlxglm.load(CHECKPOINTS["mini-g64"], **options)
    slab, caches = model._glm.pool.slab, []
    expected = np.array(model(mx.array([IDS[:300]])))

    def fill_caches():
        while len(caches) < 20:
            caches.append(model.make_cache())
            np.testing.assert_array_equal(model(mx.array([IDS[:300]]), caches[-1]), expected)

    with pytest.raises(PoolFullError, match="Drop a cache"):
        fill_caches()
    assert (caches[-1][0].offset, slab.is_whole) == (0, False)
    caches.clear()
    for _ in range(QUIET_PASSES):
        model(mx.array([IDS[:1]]))
    assert slab.is_whole
