"""`mlxglm models`. Deleting the wrong file is the worst fault, so most tests compare whole trees."""

import gc
import json
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from typer.testing import CliRunner

from mlxglm.cli import app
from mlxglm.cli.commands import models as command
from mlxglm.conversion import overlay
from mlxglm.errors import CheckpointError, DownloadError, SettingsError
from mlxglm.formats.opening import open_checkpoint
from mlxglm.formats.strays import OVERLAY_NAME
from mlxglm.hub import fetched
from mlxglm.hub.default_model import choose_model
from mlxglm.hub.download import download
from mlxglm.hub.hashes import record_path
from mlxglm.hub.in_use import ModelLock
from mlxglm.hub.inventory import stored_models, stored_overlays
from mlxglm.hub.locate import DEMO_FOLDER, cache_storage, download_link, locate
from mlxglm.hub.manifest import manifest_path
from mlxglm.hub.removal import delete
from mlxglm.hub.removal.plan import plan_removal
from mlxglm.hub.verify import verify
from mlxglm.loading.sources import Sources
from mlxglm.system import files
from mlxglm.system.folders import data_folder
from mlxglm.system.stamps import stamp_of
from tests.checkpoint.gguf_files import PARTS
from tests.checkpoint.tools import FP8, REPO, contents, remove, rot, run
from tests.cli.running import started
from tests.engines import engine_of
from tests.paths import FIXTURES
from tests.server.harness import wait_until

GGUF = "someone/mini-GGUF"
SHARD = "out-00001.safetensors"
BYTES = sum(map(len, contents(DEMO_FOLDER).values()))


@pytest.fixture
def hub(hub, monkeypatch):
    monkeypatch.setattr(files, "flush_to_disk", lambda _: None)
    hub.publish(REPO, DEMO_FOLDER)
    return hub


@pytest.fixture
def builds(hub, tmp_path_factory):
    """Two builds with the same bytes, which in the Hub cache share every blob."""
    parts = {f"{build}/{part.name}": part.read_bytes() for build in ("Q2_K", "Q2_K_XL") for part in PARTS}
    hub.publish(GGUF, tmp_path_factory.mktemp("empty"), extra=parts)
    return f"{GGUF}:Q2_K", f"{GGUF}:Q2_K_XL"


@pytest.fixture(params=["cache", "folder"])
def to(request, tmp_path):
    return tmp_path / "my models" if request.param == "folder" else None


def models(*arguments, typed=None, code=0):
    result = CliRunner().invoke(app, ["models", *map(str, arguments)], typed, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def listed():
    return {row["name"]: row for row in json.loads(models("list", "--json"))["models"]}


def tree(*tops):
    """Each file and link, with what shows any change to it."""
    paths = (path for top in tops for path in Path(top).rglob("*") if path.is_symlink() or path.is_file())
    return {path: fetched.identity_of(path) for path in paths if "locks" not in path.parts}


def everything(tmp_path):
    return tree(tmp_path, constants.HF_HUB_CACHE, data_folder())


def stop_download(hub, to):
    hub.faults[SHARD] = [("drop", 600_000), ("status", 404)]
    with pytest.raises(DownloadError):
        download(REPO, to)


def as_released(location):
    raw = json.loads(manifest_path(location).read_text())
    del raw["fetched"]
    manifest_path(location).write_text(json.dumps(raw))


def test_a_download_is_listed_and_removed_without_a_trace(hub, to, tmp_path):
    assert "No model" in models("list")
    folder = download(REPO, to)
    models("use", REPO)
    hub.requests.clear()
    row = listed()[REPO]
    assert (row["state"], row["bytes"], row["default"], row["in_use"]) == ("complete", BYTES, True, False)
    assert f"deleted {BYTES / 1e6:.1f} MB" in models("remove", REPO, "--yes")
    assert (everything(tmp_path), listed(), hub.requests) == ({}, {}, [])
    assert not folder.exists()
    assert not cache_storage(REPO).exists()
    with pytest.raises(CheckpointError, match="has not been downloaded"):
        models("remove", REPO, "--yes")


def test_an_unfinished_download(hub, to, tmp_path):
    stop_download(hub, to)
    row = listed()[REPO]
    assert (row["state"], row["default"], row["share"]) == ("unfinished", False, row["bytes"] / BYTES)
    assert f"unfinished ({int(100 * row['share'])}%)" in models("list")
    assert any(path.suffix == ".incomplete" for path in everything(tmp_path))
    models("remove", REPO, "--yes")
    assert everything(tmp_path) == {}


def test_damage_shows_and_a_repaired_download_goes_whole(hub, to, tmp_path):
    rot((folder := download(REPO, to)) / SHARD)
    with pytest.raises(CheckpointError):
        verify(folder, hashes=True)
    assert listed()[REPO]["state"] == "damaged"
    download(REPO)
    (folder / "out-00000.safetensors").resolve().unlink()
    assert listed()[REPO]["state"] == "damaged"
    models("remove", REPO, "--yes")
    assert tree(tmp_path, constants.HF_HUB_CACHE) == {}


def test_a_volume_that_is_not_mounted(hub, tmp_path, monkeypatch):
    download(REPO, tmp_path / "Volumes/ssd/glm")
    models("use", REPO)
    (tmp_path / "Volumes/ssd").rename(tmp_path / "away")
    assert (listed()[REPO]["state"], listed()[REPO]["default"]) == ("not mounted", True)
    with pytest.raises(CheckpointError, match=r"default model cannot run.*Connect that volume"):
        choose_model(None)
    before = tree(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "VOLUMES", tmp_path / "Volumes")
        with pytest.raises(DownloadError, match="not mounted"):
            models("remove", REPO, "--yes")
    assert "deleted no file" in models("remove", REPO, "--yes")  # Anywhere else, it may as well have been deleted.
    assert (tree(tmp_path), listed()) == (before, {})
    models("remove", tmp_path / "away/glm", "--yes")
    assert everything(tmp_path) == {}


def test_it_asks_first(hub, tmp_path, monkeypatch):
    download(REPO)
    before = everything(tmp_path)
    with pytest.raises(SettingsError, match="Add --yes"):
        models("remove", REPO, typed="y\n")
    monkeypatch.setattr(command, "_can_ask", lambda: True)
    assert f"Delete {BYTES / 1e6:.1f} MB of {REPO}" in models("remove", REPO, typed="\n", code=1)
    assert everything(tmp_path) == before
    models("remove", REPO, typed="y\n")
    assert everything(tmp_path) == {}


def test_only_what_was_downloaded_is_deleted(hub, tmp_path):
    (folder := tmp_path / "glm").mkdir()
    shutil.copy(DEMO_FOLDER / SHARD, folder)
    (folder / "generation_config.json").write_text("{}")
    (folder / "out-00002.safetensors").symlink_to(shutil.copy(DEMO_FOLDER / "out-00002.safetensors", tmp_path))
    download(REPO, folder)
    download(REPO)
    (folder / "notes.txt").write_text("mine")
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    Path(shutil.copy2(folder / "out-00000.safetensors", tmp_path / "copy")).replace(folder / "out-00000.safetensors")
    (folder / "out-00003.safetensors").symlink_to((folder / "out-00003.safetensors").rename(tmp_path / "moved"))
    names = {"notes.txt", "config.json", "generation_config.json", "generation_config.json.bak", "moved"}
    names |= {f"out-0000{n}.safetensors" for n in range(4)}
    expected = {path: identity for path, identity in tree(tmp_path).items() if path.name in names}
    printed = models("remove", REPO, "--yes")
    assert tree(tmp_path) == expected
    assert "changed or replaced since the download: config.json, out-00000.safetensors, out-00003" in printed
    assert "notes.txt" in printed
    assert listed() == {}


def test_what_is_no_download_is_refused(hub, folder, tmp_path):
    snapshot = snapshot_download(REPO)
    shutil.copytree(download(REPO, tmp_path / "ours"), tmp_path / "backup")
    manifest_path(tmp_path / "ours").write_text("{")
    models("use", folder)
    before = everything(tmp_path)
    for name in ("demo", "", folder, folder / SHARD, tmp_path, snapshot, REPO, tmp_path / "ours", "someone/other"):
        with pytest.raises(CheckpointError):
            models("remove", name, "--yes")
    assert everything(tmp_path) == before
    assert {name: row["removable"] for name, row in listed().items() if row["state"] == "complete"} == {
        REPO: False,
        str(folder): False,
    }
    models("remove", tmp_path / "backup", "--yes")
    assert contents(tmp_path / "backup") == contents(DEMO_FOLDER)


@pytest.mark.parametrize("when", ["before", "in between", "at another revision"])
def test_the_hub_clients_files_stay(hub, when):
    if when == "in between":
        stop_download(hub, None)
    theirs = Path(hf_hub_download(REPO, SHARD))
    if when == "at another revision":
        hub.publish(REPO, DEMO_FOLDER)
    models("remove", download(REPO, revision="main"), "--yes")
    assert tree(cache_storage(REPO)).keys() == {theirs, theirs.resolve(), cache_storage(REPO) / "refs/main"}
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize(
    ("order", "is_released"),
    [(1, False), (-1, True), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(-1, False), (1, True)])],
)
def test_shared_blobs_go_with_the_last_build(builds, order, is_released, tmp_path):
    (tmp_path / "ssd").mkdir()
    Path(constants.HF_HUB_CACHE).symlink_to(tmp_path / "ssd")
    for build in builds:
        first = download(build)
        if is_released:
            as_released(first)
        for path in first.parent.glob("*.gguf") if build == builds[0] else ():
            os.utime(record_path(stamp_of(path)), ns=(path.lstat().st_ctime_ns,) * 2)  # however busy the machine is
    first, second = builds[::order]
    with pytest.raises(CheckpointError, match="may mean 2 models"):
        models("remove", GGUF, "--yes")
    with closing(ModelLock(locate(second))):
        assert {name: row["in_use"] for name, row in listed().items()} == {first: False, second: True}
        models("remove", first, "--yes")
    with pytest.raises(CheckpointError, match="has not been downloaded"):
        models("remove", first, "--yes")
    assert verify(locate(second), hashes=True)[1] == len(PARTS)
    models("remove", second, "--yes")
    assert everything(tmp_path) == {}


def test_builds_in_one_folder(hub, tmp_path, tmp_path_factory):
    names = {part: [part.name.replace("mini", f"mini-{kind}") for kind in ("Q2_K", "Q2_K_XL")] for part in PARTS}
    hub.publish(GGUF, tmp_path_factory.mktemp("empty"), extra={n: p.read_bytes() for p in PARTS for n in names[p]})
    download(f"{GGUF}:Q2_K_XL", tmp_path)
    before = tree(tmp_path)
    download(f"{GGUF}:mini-Q2_K", tmp_path)
    assert {str(locate(name)) for name in listed()} == {str(tmp_path / name) for name in names[PARTS[0]]}
    with pytest.raises(CheckpointError, match="may mean 2 models"):
        models("remove", tmp_path, "--yes")
    assert "Left" not in models("remove", f"{GGUF}:q2_k", "--yes")
    with pytest.raises(CheckpointError, match="has not been downloaded"):
        models("remove", f"{GGUF}:q2_k", "--yes")
    assert tree(tmp_path) == before


def test_a_folder_means_the_build_in_it_unless_it_has_a_checkpoint_of_its_own(builds, folder, tmp_path):
    download(builds[0], folder)
    with pytest.raises(CheckpointError, match="not a download"):
        models("remove", folder, "--yes")
    remove(folder, "*.*")
    models("remove", folder, "--yes")
    assert everything(tmp_path) == {}


def test_copies_go_by_their_paths_and_keep_what_they_link_to(hub, tmp_path):
    first = download(REPO, tmp_path / "a")
    (second := tmp_path / "b").mkdir()
    (second / SHARD).symlink_to(first / SHARD)
    download(REPO, second)
    assert {name: row["default"] for name, row in listed().items()} == {str(first): False, str(second): True}
    with pytest.raises(CheckpointError, match="may mean 2 models"):
        models("remove", REPO, "--yes")
    models("remove", first, "--yes")
    assert ([*first.iterdir()], [*listed()]) == ([first / SHARD], [REPO])
    assert contents(locate(REPO)) == contents(DEMO_FOLDER)


def test_overlays(hub, folder, tmp_path, monkeypatch):
    hub.publish(overlay.OFFICIAL_REPO, FP8)
    for repo in ("a/a", "b/b", "c/c"):
        hub.publish(repo, DEMO_FOLDER, without=("out-idx",))
        run("download", repo, *["--to", tmp_path / "c"] * (repo == "c/c"))
    (apart,) = stored_overlays()
    assert json.loads(models("list", "--json"))["overlays"] == [{"path": str(apart), "bytes": apart.stat().st_size}]
    assert OVERLAY_NAME in models("remove", "a/a", "--yes")
    assert open_checkpoint(locate("b/b")).has_indexer

    remove(folder, "out-idx-*")
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        overlay.add_overlay(folder)
    models("remove", "b/b", "--yes")
    assert open_checkpoint(folder).has_indexer
    assert "Left" not in models("remove", "c/c", "--yes")
    remove(folder, "*")
    download("a/a")
    models("remove", "a/a", "--yes")
    assert [path for path in everything(tmp_path) if path.parent.name != "hashes"] == []


@pytest.mark.parametrize("step", [5, 24, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 1, 6, 23, 25, 26))])
def test_a_killed_removal_is_finished_by_the_next(hub, to, step, tmp_path, monkeypatch):
    download(REPO, to)
    steps, unlink = iter(range(99)), Path.unlink

    def dying(path, **options):
        if next(steps) == step:
            raise KeyboardInterrupt
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", dying)
        CliRunner().invoke(app, ["models", "remove", REPO, "--yes"])
    if listed():
        models("remove", REPO, "--yes")
    assert [path for path in everything(tmp_path) if path.parent.name != "hashes"] == []


def test_a_manifest_of_the_release_goes_by_the_files_times(hub, to, tmp_path):
    if to:
        to.mkdir()
    theirs = Path(shutil.copy(DEMO_FOLDER / SHARD, to) if to else hf_hub_download(REPO, SHARD))
    as_released(folder := download(REPO, to))
    for path in folder.glob("[!.]*"):  # Here nothing takes any time, or on a busy machine anything may.
        at = path.lstat().st_ctime_ns + (2 * fetched.RECORD_NS if path == theirs else 0)
        os.utime(record_path(stamp_of(path)), ns=(at, at))
    if to:
        os.utime(download_link(REPO), follow_symlinks=False)  # as after a second `download`
    verify(folder, hashes=True)
    assert f"no proof that mlxglm downloaded them: {SHARD}\n" in models("remove", REPO, "--yes")
    assert [*folder.iterdir()] == [theirs]
    assert theirs.read_bytes() == (DEMO_FOLDER / SHARD).read_bytes()


def test_the_released_manifest_alone_proves_nothing(folder):
    shutil.copy(FIXTURES / "released-format-1/manifest.json", manifest_path(folder))
    models("remove", folder, "--yes")
    assert contents(folder) == contents(DEMO_FOLDER)


def assert_in_use(tmp_path):
    before = everything(tmp_path)
    with pytest.raises(CheckpointError, match="is in use"):
        models("remove", REPO, "--yes")
    assert listed()[REPO]["in_use"]
    assert everything(tmp_path) == before


def open_in(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def test_an_idle_engine_holds_its_model(hub, tmp_path):
    folder = download(REPO, tmp_path / "glm")
    stamps = [stamp_of(path) for path in (folder, *sorted(folder.iterdir()))]
    with engine_of(folder, backend="reference", prompt_cache="memory", unload_after=0.001) as engine:
        wait_until(lambda: not open_in(folder))
        assert engine.is_idle
        assert_in_use(tmp_path)
    assert [stamp_of(path) for path in (folder, *sorted(folder.iterdir()))] == stamps
    del engine
    gc.collect()
    models("remove", REPO, "--yes")


@pytest.mark.parametrize("how", ["directly", "as a mirror", "by links", "from another account"])
def test_a_loaded_model_is_in_use(hub, how, tmp_path, monkeypatch):
    folder = download(REPO, tmp_path / "glm")
    planned = plan_removal(REPO)
    links = shutil.copytree(folder, tmp_path / "links", copy_function=os.symlink)
    with monkeypatch.context() as patch:
        if how == "from another account":
            patch.setenv("HOME", str(tmp_path / "other"))
            patch.setenv("XDG_DATA_HOME", str(tmp_path / "other"))
        sources = Sources(*{"as a mirror": (DEMO_FOLDER, [folder]), "by links": (links, [])}.get(how, (folder, [])))
    assert_in_use(tmp_path)
    with pytest.raises(CheckpointError, match="is in use"):
        delete.remove(planned)  # It was loaded while the question was open.
    del sources
    delete.remove(planned)
    assert not folder.exists()


def test_a_running_download_or_verify_is_a_use(hub, tmp_path):
    seen = []

    def progress(label, *_):
        if label in ("Downloading", "Hashing") and label not in seen and stored_models():
            seen.append(label)
            with pytest.raises(CheckpointError, match="is in use"):
                plan_removal(REPO)

    verify(download(REPO, progress=progress), hashes=True, progress=progress)
    assert seen == ["Downloading", "Hashing"]


def test_a_lock_ends_with_its_process_and_listing_needs_no_mlx(hub, tmp_path):
    download(REPO, tmp_path / "glm")
    code = f"""
import sys, pathlib
from mlxglm.cli import app
from mlxglm.hub.in_use import ModelLock
app(["models", "list"], standalone_mode=False)
held = ModelLock(pathlib.Path({str(tmp_path / "glm")!r}))
print("mlx" in sys.modules, file=sys.stderr, flush=True)
sys.stdin.read()
"""
    with started([sys.executable, "-c", code], stdin=-1) as process:
        assert process.stderr.readline() == "False\n"
        assert_in_use(tmp_path)
    models("remove", REPO, "--yes")


def test_the_chosen_default_outlasts_downloads(hub, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    models("use", folder.name)
    monkeypatch.chdir("/")
    assert f"`mlxglm serve {REPO}`" in run("download", REPO)
    assert choose_model(None) == str(folder)
    assert {name: row["default"] for name, row in listed().items()} == {str(folder): True, REPO: False}
    for wrong in ([], [folder.parent / "none"], [FP8], ["someone/other"], [REPO, "--last-download"]):
        with pytest.raises((CheckpointError, SettingsError)):
            models("use", *wrong)
    with monkeypatch.context() as patch:
        patch.setenv("MLXGLM_MODEL", "demo")
        assert choose_model(None) == "demo"
    assert choose_model(None) == str(folder)
    models("use", "--last-download")
    assert choose_model(None) == REPO


def test_the_stored_default(hub):
    hub.publish("someone/other", DEMO_FOLDER)
    download(REPO), download("someone/other")
    path = Path(shutil.copy(FIXTURES / "default-model-format-1.json", data_folder() / "default-model.json"))
    assert choose_model(None) == REPO
    for text, message in (('{"version": 2}', "A newer mlxglm"), ("[", "cannot be read")):
        path.write_text(text)
        with pytest.raises(CheckpointError, match=message):
            choose_model(None)
        assert REPO in models("list")
