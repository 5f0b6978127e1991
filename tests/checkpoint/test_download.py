import hashlib
import json
import os
import shutil
import signal

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from mlxglm.errors import CheckpointError, DownloadError
from mlxglm.formats.opening import open_checkpoint
from mlxglm.hub import remote
from mlxglm.hub.download import download
from mlxglm.hub.locate import DEMO_FOLDER, locate
from mlxglm.hub.manifest import MANIFEST_NAME
from mlxglm.hub.names import RECOMMENDED_REPO
from mlxglm.hub.remote import remote_checkpoint
from mlxglm.system.files import writing_in
from tests.checkpoint.tools import FP8, REPO, contents, edit_config, remove, replace_tensors, rot, run, start_python
from tests.cli.running import mlxglm
from tests.paths import CHECKPOINTS

SHARD = "out-00001.safetensors"
SIZE = (DEMO_FOLDER / SHARD).stat().st_size
PROBE = remote.FIRST_READ_BYTES
DEMO = contents(DEMO_FOLDER)


@pytest.fixture
def hub(hub):
    hub.publish(REPO, DEMO_FOLDER)
    return hub


@pytest.fixture(params=["cache", "folder"])
def to(request, tmp_path):
    return tmp_path / "my models" if request.param == "folder" else None


def fetched(hub, repo=REPO):
    """Bytes of each large shard sent since the last call, beyond one reading of its header."""
    sent = {name: nbytes - PROBE for (r, name), nbytes in hub.sent.items() if r == repo and nbytes > PROBE}
    hub.sent.clear()
    return sent


def interrupt(hub, to, nbytes):
    """Download everything but the end of SHARD."""
    hub.faults[SHARD] = [("flip", 0)] * 2
    with pytest.raises(DownloadError, match="wrong hash"):
        download(REPO, to)
    hub.faults[SHARD] = [("drop", nbytes), *[("status", 503)] * 2]
    with pytest.raises(DownloadError, match=f"{SHARD}.*503.*keeps what has arrived"):
        download(REPO, to)
    hub.sent.clear()


def limit_space(monkeypatch, free):
    usage = shutil.disk_usage(DEMO_FOLDER)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))


def test_a_download_is_whole_found_offline_and_not_repeated(hub, to):
    steps = []
    folder = download(REPO, to, progress=lambda *step: steps.append(step))
    total = sum(map(len, DEMO.values()))
    assert contents(folder) == DEMO
    assert steps[-1] == ("Downloading", total, total)
    assert not list(folder.parents[1].rglob("*.incomplete" if to is None else "my models/*.incomplete"))

    hub.sent.clear()
    steps.clear()
    assert download(REPO, progress=lambda *step: steps.append(step)) == folder
    assert fetched(hub) == {}
    assert {label for label, _, _ in steps} == {"Reading headers", "Downloading"}
    hub.close()
    assert locate(REPO) == folder


def test_the_default_is_the_audited_revision_and_other_tools_see_it(hub):
    audited = hub.publish(RECOMMENDED_REPO, DEMO_FOLDER, commit="fd9b461ac7cae4b921470d0db12230c6505bd03c")
    hub.publish(RECOMMENDED_REPO, CHECKPOINTS["mini-row"])
    assert audited in run("download")
    folder = locate(RECOMMENDED_REPO)
    assert contents(folder) == DEMO
    assert snapshot_download(RECOMMENDED_REPO, revision=audited, local_files_only=True) == str(folder)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    assert remote_checkpoint(RECOMMENDED_REPO).experts[1][0][0].describe() == "int4 g64"


def test_dropped_connections_and_busy_servers_cost_no_byte(hub, to):
    hub.faults[SHARD] = [("drop", 100_001), ("status", 503), *[("drop", 50_000)] * 5]
    hub.faults["tokenizer.json"] = [("drop", 999)]
    assert contents(download(REPO, to)) == DEMO
    assert fetched(hub)[SHARD] == SIZE
    assert not hub.faults[SHARD]


def test_a_rate_limit_is_waited_out(hub):
    hub.faults[SHARD] = [("status", 429)]
    assert contents(download(REPO)) == DEMO


def test_a_later_run_resumes_at_the_byte_and_at_the_same_revision(hub, to):
    interrupt(hub, to, 700_001)
    with pytest.raises(CheckpointError, match=f"not finished. Run `mlxglm download {REPO}`"):
        locate(REPO)
    hub.publish(REPO, CHECKPOINTS["mini-row"])
    assert contents(download(REPO)) == DEMO == contents(locate(REPO))
    assert fetched(hub) == {SHARD: SIZE - 700_001}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_download_resumes(hub, tmp_path, how):
    hub.faults[SHARD] = [("stall", 900_000)]
    partial = tmp_path / f".{hashlib.sha256(DEMO[SHARD]).hexdigest()}.incomplete"
    process = start_python(
        "import os, pathlib, signal\n"
        "os.environ['HF_HUB_DOWNLOAD_TIMEOUT'] = '1'\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from mlxglm.hub.download import download\n"
        f"partial, once = pathlib.Path({str(partial)!r}), iter([True])\n"
        "def progress(*_):\n"
        "    if partial.exists() and partial.stat().st_size > 500_000 and next(once, False):\n"
        f"        os.kill(os.getpid(), {int(how)})\n"
        f"download({REPO!r}, partial.parent, progress=progress)"
    )
    process.communicate()
    assert process.returncode == -how
    arrived = partial.stat().st_size
    assert 500_000 < arrived <= 900_000

    hub.sent.clear()
    assert contents(download(REPO)) == DEMO
    assert fetched(hub)[SHARD] == SIZE - arrived


def test_a_server_that_ignores_ranges_still_gives_the_right_bytes(hub):
    hub.serves_ranges = False
    hub.faults[SHARD] = [("drop", 300_001)]
    assert contents(download(REPO)) == DEMO
    assert not hub.faults[SHARD]


def test_a_wrong_hash_is_fetched_again_and_never_gets_the_name(hub, tmp_path):
    hub.faults[SHARD] = [("flip", 500_000)] * 2
    hub.faults["tokenizer.json"] = [("flip", 9)]
    with pytest.raises(DownloadError, match=f"^{SHARD} arrived twice with the wrong hash"):
        download(REPO, tmp_path)
    assert contents(tmp_path) == {name: data for name, data in DEMO.items() if name != SHARD}


def test_a_rotten_partial_file_is_started_again(hub, tmp_path):
    interrupt(hub, tmp_path, 700_000)
    rot(*tmp_path.glob("*.incomplete"))
    assert contents(download(REPO, tmp_path)) == DEMO


def test_room_for_the_remainder_and_one_gib_is_required_up_front(hub, to, monkeypatch):
    with monkeypatch.context() as patch:
        limit_space(patch, 2**30 + sum(map(len, DEMO.values())) - 1)
        with pytest.raises(DownloadError, match=r"5\.1 MB are still to be written.*--to DIR"):
            download(REPO, to)
    assert fetched(hub) == {}

    interrupt(hub, to, 700_000)
    limit_space(monkeypatch, 2**30 + SIZE - 700_000 - 1)
    with pytest.raises(DownloadError, match=r"0\.5 MB are still to be written"):
        download(REPO, to)
    limit_space(monkeypatch, 2**30 + SIZE - 700_000)
    assert contents(download(REPO, to)) == DEMO
    limit_space(monkeypatch, 0)
    assert contents(download(REPO, to)) == DEMO


def test_a_disk_that_fills_midway_loses_nothing(hub, tmp_path):
    process = start_python(
        "import pathlib, resource, sys\n"
        "from mlxglm.hub.download import download\n"
        "sys.dont_write_bytecode = True\n"  # Python would keep a file of it that the limit had cut short.
        "resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))\n"
        f"download({REPO!r}, pathlib.Path({str(tmp_path)!r}))"
    )
    assert "DownloadError: Cannot write in" in process.communicate()[1]
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("*.incomplete")}
    assert max(sizes.values()) == 600_000

    hub.sent.clear()
    assert contents(download(REPO, tmp_path)) == DEMO
    large = [data for data in DEMO.values() if len(data) > 600_000]
    kept = sum(sizes.get(f".{hashlib.sha256(data).hexdigest()}.incomplete", 0) for data in large)
    assert sum(n for name, n in fetched(hub).items() if len(DEMO[name]) > 600_000) == sum(map(len, large)) - kept


@pytest.mark.parametrize(
    ("repo", "revision", "message"),
    [
        ("someone/absent", None, "The Hub has no someone/absent"),
        (REPO, "v9", "The Hub has no .* at revision v9"),
        ("someone/gated", None, "gated.*hf auth login"),
        ("../../etc", None, "not a Hub id"),
        ("some--one/mini", None, "not a Hub id"),
        ("", None, "not a Hub id"),
    ],
)
def test_a_repository_that_cannot_be_had(hub, tmp_path, repo, revision, message):
    hub.publish("someone/gated", DEMO_FOLDER)
    hub.gated.add("someone/gated")
    with pytest.raises(DownloadError, match=message):
        download(repo, tmp_path / "new", revision)
    assert not (tmp_path / "new").exists()


def test_no_network_and_offline_mode(hub, monkeypatch):
    hub.close()
    with pytest.raises(DownloadError, match="Check the network"):
        remote_checkpoint(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        download(REPO)


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    download(REPO)
    assert hub.tokens == {"hub": {"Bearer hf_test"}, "cdn": {None}}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: remove(folder, "out-00002*"), "out-00002.*fault is in the repository"),
        (lambda folder: os.truncate(folder / SHARD, 10**6), "1,000,000 bytes"),
        (lambda folder: edit_config(folder, model_type="llama"), "llama"),
        (lambda folder: edit_config(folder, quantization={"mode": "mxfp4"}), "mxfp4"),
        (lambda folder: remove(folder, "tokenizer.json"), "no tokenizer"),
        (lambda folder: remove(folder, "*.safetensors"), "holds no"),
        (lambda folder: remove(folder, "*") or shutil.copytree(FP8, folder, dirs_exist_ok=True), "mlxglm convert"),
    ],
)
def test_what_cannot_run_is_refused_from_its_headers(hub, folder, damage, message):
    damage(folder)
    hub.publish(REPO, folder)
    with pytest.raises(CheckpointError, match=message):
        download(REPO)
    assert fetched(hub) == {}


def test_bad_builds_draw_a_warning_before_the_download(hub, tmp_path, caplog, monkeypatch):
    download(REPO)
    assert not caplog.messages
    row = shutil.copytree(CHECKPOINTS["mini-row"], tmp_path / "row")
    replace_tensors(row, {"model.layers.6.eh_proj.weight": np.zeros(128 * 128, np.uint8)})
    hub.publish("someone/row", row)
    limit_space(monkeypatch, 0)
    with pytest.raises(DownloadError):
        download("someone/row")
    experts, mtp = caplog.messages
    assert "per-row int4 experts" in experts and "int4 MTP" in mtp and RECOMMENDED_REPO in mtp


def test_names_in_a_listing_cannot_leave_the_folder(hub, tmp_path):
    names = ("../up.json", str(tmp_path / "absolute.json"), "sub/down.json", "..", MANIFEST_NAME, "run.py")
    hub.publish(REPO, DEMO_FOLDER, extra=dict.fromkeys(names, b"{}"))
    download(REPO, tmp_path / "model")
    assert {path.name for path in tmp_path.rglob("*")} == {"model", MANIFEST_NAME, *DEMO}
    assert json.loads((tmp_path / "model" / MANIFEST_NAME).read_text())["repo"] == REPO


def test_a_listing_without_a_proper_commit_is_refused(hub):
    hub.publish(REPO, DEMO_FOLDER, commit="../../elsewhere")
    with pytest.raises(DownloadError, match="no proper listing"):
        download(REPO)


def test_a_copy_made_by_hand_is_checked_and_completed(hub, folder):
    os.truncate(folder / SHARD, 400_000)
    rot(folder / "out-00002.safetensors")
    edit_config(folder, index_topk=0)
    download(REPO, folder)
    assert contents(folder) == DEMO
    assert fetched(hub) == {SHARD: SIZE - 400_000, "out-00002.safetensors": len(DEMO["out-00002.safetensors"])}
    assert json.loads((folder / "config.json.bak").read_text())["index_topk"] == 0


@pytest.mark.parametrize("other", [CHECKPOINTS["mini-row"], FP8])
def test_another_checkpoint_is_never_overwritten(hub, tmp_path, other):
    folder = shutil.copytree(other, tmp_path / "other")
    with pytest.raises(DownloadError, match="holds another checkpoint"):
        download(REPO, folder)
    assert contents(folder) == contents(other)


def test_nor_is_another_model_of_the_same_shape(hub, folder):
    for path in folder.glob("*.safetensors"):
        rot(path)
    before = contents(folder)
    with pytest.raises(DownloadError, match="holds another checkpoint"):
        download(REPO, folder)
    assert contents(folder) == before


def test_the_hub_clients_own_files_are_reused(hub):
    hf_hub_download(REPO, SHARD)
    commit = hub.publish(REPO, DEMO_FOLDER, extra={"notes.json": b"{}"})
    hub.sent.clear()
    folder = download(REPO, revision="main")
    assert folder.name == commit and SHARD not in fetched(hub)
    assert contents(locate(REPO)) == DEMO | {"notes.json": b"{}"}


def test_a_cache_on_a_volume_without_links(hub, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("pathlib.Path.symlink_to", refuse)
    folder = download(REPO)
    assert contents(folder) == DEMO
    assert not list((folder.parents[1] / "blobs").iterdir())


def test_two_downloads_do_not_share_a_folder(hub, tmp_path):
    with writing_in(tmp_path), pytest.raises(DownloadError, match="Another mlxglm command"):
        download(REPO, tmp_path)


def test_a_file_in_place_of_the_folder(hub, folder):
    with pytest.raises(DownloadError, match="Cannot write in"):
        download(REPO, folder / "config.json")


@pytest.mark.parametrize("first_read", [PROBE, 100])
def test_remote_headers_describe_the_same_checkpoint(hub, monkeypatch, first_read):
    monkeypatch.setattr(remote, "FIRST_READ_BYTES", first_read)
    there, here = remote_checkpoint(REPO), open_checkpoint(DEMO_FOLDER)
    assert there.config == here.config and there.has_mtp and there.has_indexer
    assert [(s.path.name, s.nbytes, s.header_sha256) for s in there.shards] == [
        (s.path.name, s.nbytes, s.header_sha256) for s in here.shards
    ]
    assert max(hub.sent.values()) <= PROBE


def test_fit_plans_a_hub_id_from_its_headers(hub):
    def plan(model):
        return json.loads(mlxglm("fit", model, "--ram", "16GB", "--ssd-gbps", 5, "--json").stdout) | {"model": ""}

    assert plan(REPO) == plan("demo")
    assert max(hub.sent.values()) <= remote.FIRST_READ_BYTES
    assert "The Hub has no nobody/nothing" in mlxglm("fit", "nobody/nothing", code=1).stderr
