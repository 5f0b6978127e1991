import errno
import os
import shutil
import time

import mlx.core as mx
import numpy as np
import pytest

from mlxglm.errors import CheckpointError, ReadError
from mlxglm.experts import reader
from mlxglm.experts.drives import Drive
from mlxglm.experts.policy import DecayedCounts
from mlxglm.experts.slots import allocate_slots
from mlxglm.experts.store import ExpertStore
from mlxglm.experts.work import cut_into_rounds
from mlxglm.loading.build import load_model
from mlxglm.settings import Settings
from mlxglm.sizes import PAGE
from mlxglm.tiles import ROUND_ROWS
from tests.expected import arrays, feed, model_of
from tests.paths import CHECKPOINTS

IDS = arrays("mini-g64")["long_ids"].tolist()


def test_slots_are_aligned_views_that_a_read_fills_in_place():
    slots = allocate_slots(5, PAGE)
    for number, slot in enumerate(slots):
        slot.memory[:] = bytes([number]) * PAGE
    assert [np.frombuffer(slot.memory, np.uint8).ctypes.data % PAGE for slot in slots] == [0] * 5
    assert [mx.max(slot.words ^ 0x01010101 * n).item() for n, slot in enumerate(slots)] == [0] * 5


def test_rounds_are_bounded_and_cover_each_pair_once():
    ids = [[7, token % 5] for token in range(2500)]
    rounds = cut_into_rounds(ids)
    assert max(sum(len(a.pairs) for a in assignments) for assignments in rounds) == ROUND_ROWS
    found = [(a.expert, pair) for assignments in rounds for a in assignments for pair in a.pairs]
    assert found == sorted((ids[pair // 2][pair % 2], pair) for pair in range(5000))


def test_a_prompt_reads_each_expert_at_most_once():
    model = model_of(expert_slots=0)
    feed(model, IDS)
    needed = sum(len(np.unique(layer)) for layer in arrays("mini-g64")["long_experts"])
    assert model.counters.misses == needed
    assert model.counters.bytes_read <= 160 * model.stack.experts.layouts[1][0].used


def test_a_prompt_too_short_to_read_ahead_does_not_flush_the_cache():
    model = model_of(expert_slots=30)
    feed(model, IDS[300:340], 1)
    before = set(model.stack.experts.largest.ready)
    feed(model, IDS[:63])
    assert len(before) == 30
    assert len(before & set(model.stack.experts.largest.ready)) >= 24


def test_failed_reads_lose_no_slot_and_leave_none_ready(monkeypatch):
    model, random, preadv = model_of(expert_slots=12), np.random.default_rng(0), os.preadv
    store, expected = model.stack.experts, feed(model_of(), IDS[:12])

    def scribble_and_fail(descriptor, buffers, offset):
        if random.random() < 0.02:
            buffers[0][:] = b"\xff" * len(buffers[0])
            raise OSError(errno.EIO, "Input/output error")
        return preadv(descriptor, buffers, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", scribble_and_fail)
        for size in (12, 40, 300) * 3:
            with pytest.raises(ReadError):
                feed(model, IDS[:size] * 3, size)
            assert len(store.largest.free) + len(store.largest.ready) == 12 + 16
            assert set(store.largest.ready) == store.largest.policy._kept
    np.testing.assert_array_equal(feed(model, IDS[:12]), expected)


def test_an_expert_stays_only_in_a_slot_of_its_own_size():
    model = model_of("mini-gguf", expert_slots=20)
    store = model.stack.experts
    for ids, piece in ((IDS[:10], 1), (IDS[:300], None), (IDS[300:340], 1)):
        feed(model, ids, piece)
    assert len(store.classes) == 3  # The five sizes of expert fill three numbers of pages.
    for size_class in store.classes.values():
        layers = [layer for layer, own in store.class_of.items() if own is size_class]
        assert size_class.slot_bytes == max(layout.nbytes for layer in layers for layout in store.layouts[layer])
        assert {len(slot.memory) for slot in (*size_class.free, *size_class.ready.values())} == {size_class.slot_bytes}
        assert set(size_class.ready) == size_class.policy._kept
        assert {key // 32 for key in size_class.ready} <= set(layers)
        assert len(size_class.free) + len(size_class.ready) == 4 * len(layers) + 16 * (size_class is store.largest)
    assert sum(len(size_class.ready) for size_class in store.classes.values()) >= 18


def test_the_slab_takes_the_bytes_that_the_plan_counts():
    loaded = load_model(CHECKPOINTS["mini-gguf"], Settings(expert_slots=33, mtp="on"))
    for store, item in (
        (loaded.model.stack.experts, "expert_slab"),
        (loaded.model.mtp.stack.experts, "mtp_expert_slab"),
    ):
        assert sum(len(slot.memory) for each in store.classes.values() for slot in each.free) == loaded.plan.items[item]


def test_dropped_hits_of_a_later_round_cannot_starve_an_earlier_one():
    model = model_of(expert_slots=0)
    main = model.stack.experts
    store = ExpertStore(main.config, main.layouts, main.reader, main.ops)
    for count, cached in ((8, True), (4, False)):
        store.add_slots(allocate_slots(count, store.largest.slot_bytes), cached=cached)
    # Experts 24 to 31 are cached, then lose their places to 0 to 7. All the while 8 to 23 need a slot too.
    for ids in (
        [[24 + (token + k) % 8 for k in range(4)] for token in range(8)],
        [[t % 8, (t + 1) % 8, (t + 2) % 8, 8 + t % 24] for t in range(2000)],
    ):
        with store.visit(1, tokens=1) as visit:
            outputs = list(visit.compute(mx.ones((len(ids), 128)), cut_into_rounds(ids)))
            mx.async_eval([output.rows for output in outputs])
        store.settle()
        assert sum(len(output.pairs) for output in outputs) == 4 * len(ids)
        for _ in range(2000):
            store.largest.policy.use(1, {})
    assert len(store.largest.free) + len(store.largest.ready) == 12
    assert set(store.largest.ready) == store.largest.policy._kept


def test_a_drive_that_comes_back_is_opened_again(tmp_path):
    model = model_of(expert_slots=0)
    expected, dead = feed(model, IDS[:5]), os.open(tmp_path, os.O_RDONLY)
    for descriptor in model.stack.experts.reader.drives[0]._descriptors.values():
        os.dup2(dead, descriptor)
    os.close(dead)
    with pytest.raises(ReadError):
        feed(model, IDS[:5])
    np.testing.assert_array_equal(feed(model, IDS[:5]), expected)


def test_a_shard_cut_while_running_is_a_read_error(tmp_path):
    folder = shutil.copytree(CHECKPOINTS["mini-g64"], tmp_path / "model")
    model = model_of(folder, expert_slots=0)
    os.truncate(folder / "out-00002.safetensors", 100_000)
    with pytest.raises(ReadError, match=r"out-00002\.safetensors"):
        feed(model, IDS[:20])


def test_the_policy_keeps_what_returns_in_a_cache_smaller_than_a_token():
    policy, hits = DecayedCounts(layers=10, experts=100, capacity=10), 0
    for token in range(20):
        for layer in range(10):
            hits += layer * 100 in policy
            policy.use(layer, {0: 1.0, 1 + 2 * token: 1.0, 2 + 2 * token: 1.0})
    assert hits >= 170  # An LRU would have none.


@pytest.fixture
def drive_reads(monkeypatch):
    """Each read's folder. `behaviour[folder]` runs before it."""
    folders, behaviour, read = [], {}, Drive.read

    def watched(drive, *arguments):
        behaviour.get(drive.folder, lambda: None)()
        read(drive, *arguments)
        folders.append(drive.folder)

    monkeypatch.setattr(Drive, "read", watched)
    monkeypatch.setattr(reader, "PIECE_BYTES", PAGE)
    return folders, behaviour


def mirror_of(folder, pattern):
    folder.mkdir()
    for path in CHECKPOINTS["mini-g64"].glob(pattern):
        shutil.copy(path, folder)
    return folder


def test_a_partial_mirror_shares_the_reads_and_is_never_written(tmp_path, drive_reads):
    mirror = mirror_of(tmp_path / "mirror", "out-0000[12]*")
    stamps = {path: path.stat().st_mtime_ns for path in mirror.iterdir()}
    logits = feed(model_of(expert_slots=0, mirrors=(mirror,)), IDS[:12], 1)
    assert set(drive_reads[0]) == {mirror, CHECKPOINTS["mini-g64"]}
    np.testing.assert_array_equal(logits, feed(model_of(), IDS[:12], 1))
    assert {path: path.stat().st_mtime_ns for path in mirror.iterdir()} == stamps


def test_a_slow_drive_gets_few_reads(tmp_path, drive_reads):
    (folders, behaviour), mirror = drive_reads, mirror_of(tmp_path / "mirror", "out-*")
    behaviour[mirror] = lambda: time.sleep(0.1)
    feed(model_of(expert_slots=0, mirrors=(mirror,)), IDS[:12], 1)
    assert 0 < folders.count(mirror) < len(folders) / 5


@pytest.mark.parametrize("failing", ["mirror", "primary"])
def test_a_drive_that_fails_is_dropped_with_one_warning(failing, tmp_path, drive_reads, caplog):
    def unplugged():
        raise OSError(errno.ENXIO, "Device not configured")

    expected, mirror = feed(model_of(), IDS[:12], 3), mirror_of(tmp_path / "mirror", "out-*")
    model = model_of(expert_slots=0, mirrors=(mirror,))
    drive_reads[1][mirror if failing == "mirror" else CHECKPOINTS["mini-g64"]] = unplugged
    model.stack.experts.reader._lanes[failing == "mirror"].recent_seconds = 0  # or a busy machine could avoid it
    np.testing.assert_array_equal(feed(model, IDS[:12], 3), expected)
    assert caplog.text.count("Dropping") == 1
    drive_reads[1].update(dict.fromkeys((mirror, CHECKPOINTS["mini-g64"]), unplugged))
    with pytest.raises(ReadError):
        feed(model, IDS[:12])


def test_a_wrong_or_empty_mirror_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="holds none"):
        model_of(mirrors=(tmp_path,))
    with pytest.raises(CheckpointError, match=r"out-00000\.safetensors differs"):
        model_of(mirrors=(CHECKPOINTS["mini-row"],))
