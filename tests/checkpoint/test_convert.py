import os
import shutil
import signal
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from mlxglm.conversion import writer
from mlxglm.conversion.convert import convert
from mlxglm.conversion.quantize import plan_recipes, quantize
from mlxglm.errors import CheckpointError, DownloadError
from mlxglm.formats.opening import open_checkpoint
from mlxglm.formats.shards import read_extent, read_shard
from mlxglm.system.transfer import Transfer
from tests.checkpoint.tools import (
    FP8,
    assert_same_tensors,
    contents,
    load_all,
    load_shard,
    remove,
    replace_tensors,
    rot,
    run,
    start_python,
)
from tests.paths import CHECKPOINTS

Q_B = "model.layers.3.self_attn.q_b_proj.weight"  # [256, 192]


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(FP8, tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_same_container(out, expected):
    assert contents(out).keys() == contents(expected).keys() == {path.name for path in out.iterdir()}
    for name, data in contents(expected).items():
        if name.endswith(".json"):
            assert (out / name).read_bytes() == data
        else:
            assert_same_tensors(load_shard(out / name), load_shard(expected / name))
            assert (out / name).read_bytes().endswith(data[8 + int.from_bytes(data[:8], "little") :])


@pytest.mark.parametrize(("name", "flags"), [("mini-g64", []), ("mini-row", ["--encoding", "row"])])
def test_the_bytes_equal_those_of_colibris_converter(out, name, flags):
    assert str(out) in run("convert", FP8, out, *flags)
    assert_same_container(out, CHECKPOINTS[name])
    assert "all 8 files match" in run("verify", out, "--hashes")
    with safe_open(out / "out-mtp-00000.safetensors", "np") as shard:
        assert shard.metadata()["mlxglm.format"] == "1"


def test_the_size_of_a_band_does_not_matter(out, monkeypatch):
    monkeypatch.setattr(writer, "BAND_VALUES", 1)
    convert(FP8, out)
    assert_same_container(out, CHECKPOINTS["mini-g64"])


def test_killed_midway_and_run_again(out):
    process = start_python(
        "import os, pathlib\n"
        "from mlxglm.conversion.convert import convert\n"
        f"convert(pathlib.Path({str(FP8)!r}), pathlib.Path({str(out)!r}), 'g64',\n"
        "        lambda label, done, total: label == 'Converting' and done > total / 2 and os.kill(os.getpid(), 9))"
    )
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    finished = {path: path.stat().st_ino for path in out.glob("out-*")}
    assert len(finished) == 2 and list(out.glob(".*.tmp"))
    with pytest.raises(CheckpointError):
        open_checkpoint(out)

    convert(FP8, out)
    assert_same_container(out, CHECKPOINTS["mini-g64"])
    assert {path: path.stat().st_ino for path in finished} == finished


def test_a_bf16_source_without_mtp_or_indexer(source, out):
    tensors = {name: v for name, v in load_all(source).items() if ".layers.6." not in name and ".indexer." not in name}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales, weights = tensors.pop(name), tensors[name.removesuffix("_scale_inv")]
        scales = np.kron(scales, np.ones((128, 128), np.float32))[: weights.shape[0], : weights.shape[1]]
        tensors[name.removesuffix("_scale_inv")] = (weights.astype(np.float32) * scales).astype(ml_dtypes.bfloat16)
    remove(source, "*.safetensors*")
    save_file(tensors, source / "model.safetensors")

    convert(source, out)
    checkpoint, written = open_checkpoint(out), load_all(out)
    assert not checkpoint.has_mtp and not checkpoint.has_indexer
    codes = np.stack([written[Q_B] & 15, written[Q_B] >> 4], axis=1).reshape(-1, 64) - 8.0
    groups, scales = tensors[Q_B].astype(np.float32).reshape(-1, 64), written[f"{Q_B}.qs"][:, None]
    np.testing.assert_array_equal(scales, np.abs(groups).max(axis=1, keepdims=True) / np.float32(7))
    assert (np.abs(codes - groups / scales) <= 0.5).all()


def test_ties_round_to_even_and_zeros_stay_zero():
    codes, scales = quantize(np.array([[7, 0.5, 1.5, -2.5], [0, 0, 0, 0]], np.float32), 4, 4)
    assert codes == bytes([0x8F, 0x6A, 0x88, 0x88])
    assert scales == np.array([1, 1e-8], np.float32).tobytes()


def test_memory_does_not_grow_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BAND_VALUES", 1)
    save_file({"w": np.ones((65536, 64), np.float32)}, tmp_path / "in.safetensors")  # 16 MiB
    recipes = plan_recipes(read_shard(tmp_path / "in.safetensors").tensors, {"w": (65536, 64)}, bits=4, group=64)
    tracemalloc.start()
    try:
        writer.write_shard(tmp_path / "out.safetensors", recipes, {}, read_extent, Transfer())
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda source: remove(source, "model-00003*"), "lacks the tensor"),
        (lambda source: os.truncate(source / "model-00004-of-00004.safetensors", 10**6), "model-00004.*1,000,000"),
        (lambda source: replace_tensors(source, {f"{Q_B}_scale_inv": None}), "lacks the tensor .*_scale_inv"),
        (lambda source: replace_tensors(source, {f"{Q_B}_scale_inv": np.ones(1, np.float32)}), r"shape \[2, 2\]"),
        (lambda source: remove(source, "tokenizer.json"), "no tokenizer"),
    ],
)
def test_a_bad_source_is_refused_before_anything_is_written(source, out, damage, message):
    damage(source)
    with pytest.raises(CheckpointError, match=message):
        convert(source, out)
    assert not out.exists()


def test_nan_stops_the_conversion_and_leaves_no_half_shard(source, out):
    replace_tensors(source, {Q_B: np.full((256, 192), np.nan, ml_dtypes.float8_e4m3fn)})
    with pytest.raises(CheckpointError, match=f"{Q_B} in .*model-00003.*NaN"):
        convert(source, out)
    assert sorted(path.name for path in out.iterdir()) == ["out-00000.safetensors", "out-00001.safetensors"]


def test_nothing_is_overwritten(source, folder, out):
    with pytest.raises(CheckpointError, match="official FP8 or BF16"):
        convert(folder, out)
    convert(source, out, "row")
    other = out.with_name("other")
    other.mkdir()
    (other / "config.json").write_text("{}")
    for taken in (source, folder, out, other):
        before = contents(taken)
        with pytest.raises(CheckpointError, match="Choose an empty folder"):
            convert(source, taken, "g64")
        assert contents(taken) == before


def test_too_little_room_is_refused(out, monkeypatch):
    usage = shutil.disk_usage(FP8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**30 + 10**6))
    with pytest.raises(DownloadError, match=r"4\.9 MB are still to be written.*Free 3\.9 MB"):
        convert(FP8, out)
    assert not list(out.iterdir())


def test_verify_finds_rot_and_convert_mends_it(out):
    convert(FP8, out)
    rot(out / "out-00002.safetensors")
    with pytest.raises(CheckpointError, match=r"out-00002\.safetensors does not match its hash.\nDelete .* convert"):
        run("verify", out, "--hashes")
    remove(out, "out-00002*")
    convert(FP8, out)
    assert_same_container(out, CHECKPOINTS["mini-g64"])
