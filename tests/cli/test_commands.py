import json
import shutil
import socket
import subprocess
import sys

import openai
import pytest

from mlxglm.cli.startup import Launch
from mlxglm.experts.visit import LayerVisit
from mlxglm.measure import bench as bench_run
from mlxglm.measure.disk_speed import DiskRate
from mlxglm.model.glm import Glm
from mlxglm.model.layer import Layer
from mlxglm.settings import Settings
from tests.cli.running import MLXGLM, complete, mlxglm, started, url_of
from tests.engines import tokenizer
from tests.expected import cases
from tests.paths import CHECKPOINTS

CASES = cases("mini-g64")


def test_help_imports_nothing_heavy():
    heavy = {"mlx", "numpy", "aiohttp", "tokenizers", "prompt_toolkit", "pydantic"}
    program = f"import sys, mlxglm.cli; print(*sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"\n"
    assert "tiny test model" in mlxglm("--help").stdout


def test_generate_streams_the_answer_and_keeps_reasoning_apart():
    result = mlxglm(
        "generate", "demo", "--prompt", "-", "--thinking", "TRUE", "--temp", 0, input="\ufeffWhat is 17 + 8?"
    )
    assert result.stdout == "17 + 8 = 25.\n"
    assert "That makes 25." in result.stderr
    assert "tiny test model" in result.stderr


def test_generate_takes_a_thinking_budget():
    flags = ["--thinking", "on", "--thinking-budget", 2, "--temp", 0, "--max-tokens", 4, "--json"]
    result = json.loads(mlxglm("generate", "demo", "--prompt", "What is 17 + 8?", *flags).stdout)
    assert tokenizer().decode(result["token_ids"][2:3]) == "</think>"


def test_generate_raw_as_json():
    case = CASES["tool_add"]
    flags = ["--raw", "--json", "--temperature", "0", "--mtp", "1", "--expert-slots", "0"]
    result = json.loads(mlxglm("generate", "demo", "--prompt", case["prompt"], *flags).stdout)
    assert (result["text"], result["token_ids"]) == (case["output_text"], case["output_ids"])
    stats = result["stats"]
    assert (result["finish_reason"], stats["prompt_tokens"], stats["expert_hits"]) == ("stop", 220, 0)
    assert stats["expert_bytes_read"] > 12_000 * stats["expert_misses"] > 0
    assert stats["drafted"] >= stats["accepted"] > 0
    assert {"backend", "prefill_seconds", "decode_seconds"} < set(stats)


def test_fit_plans_the_recommended_checkpoint_offline():
    flags = ["--ram", "32GB", "--memory-budget", "25GiB", "--ctx", "4096", "--mtp", "on", "--ssd-gbps", "5"]
    plan = json.loads(mlxglm("fit", *flags, "--json", "--skus").stdout)
    assert (plan["fits"], plan["limit_bytes"], plan["context_length"]) == (True, 25 << 30, 4096)
    assert sum(plan["items"].values()) == plan["planned_bytes"]
    assert plan["full_context"]["items"]["kv"] == 8 * plan["items"]["kv"]
    assert plan["full_context"]["expert_slots"] < plan["expert_slots"]
    assert set(plan["forecast"]) == {"hit_rate", "tokens_per_second", "first_token_seconds"}
    assert [sku["fits"] for sku in plan["skus"]] == [False, False] + [True] * 10
    text = mlxglm("fit", *flags, "--skus", "--macs", 2).stdout
    assert all(words in text for words in ("FITS", "Forecast", "Headroom", "That is slow", "512 GB", "2 Macs"))


def test_fit_without_a_model_helps_to_choose_a_build():
    flags = ["--ram", "24GB", "--memory-budget", "19GiB", "--ssd-gbps", 5]
    builds = {build["name"]: build for build in json.loads(mlxglm("fit", *flags, "--json").stdout)["builds"]}
    assert [name for name, build in builds.items() if build["default"]] == ["g64"]
    assert (builds["UD-IQ2_M"]["fits"], builds["UD-Q4_K_XL"]["fits"]) == (True, False)
    assert (builds["UD-IQ2_M"]["quality"]["top_1_percent"], builds["E8"]["quality"]) == (78.5, None)
    text = mlxglm("fit", *flags).stdout
    assert all(words in text for words in ("faster and worse", "not published", "Unsloth's", "does not fit", "room"))
    assert builds["UD-Q2_K_XL"]["command"] == "mlxglm download UD-Q2_K_XL"
    assert "Published builds" not in mlxglm("fit", "demo", *flags).stdout


def test_serve_answers_the_openai_sdk_from_a_gguf_with_mtp_on():
    case = cases("mini-gguf")["tool_add"]
    with started([*MLXGLM, "serve", CHECKPOINTS["mini-gguf"], "--mtp", "on", "--port", 0, "--no-disk-cache"]) as server:
        client = openai.OpenAI(base_url=f"{url_of(server)}/v1", api_key="any", max_retries=0)
        reply = client.chat.completions.create(
            model="any", messages=case["messages"], tools=case["tools"], temperature=0, reasoning_effort="xhigh"
        )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.usage.prompt_tokens) == ("add", len(case["prompt_ids"]))
    assert all(
        f"<arg_value>{value}</arg_value>" in case["output_text"]
        for value in json.loads(call.function.arguments).values()
    )


def test_fit_refuses_8_gib():
    assert "DOES NOT FIT" in mlxglm("fit", "--ram", "8GiB", "--ssd-gbps", 5, code=1).stdout


def test_loading_obeys_the_plan_that_fit_shows():
    flags = ["demo", "--memory-budget", "612MiB", "--ctx", 512]
    plan = json.loads(mlxglm("fit", *flags, "--json").stdout)
    with started([*MLXGLM, "serve", *flags, "--port", 0]) as server:
        loaded = next(line for line in server.stderr if line.startswith("Loaded"))
    assert f"{plan['planned_bytes'] / 2**20:.1f} MiB planned, {plan['expert_slots']} expert slots" in loaded


def test_doctor_checks_the_known_answer(tmp_path):
    report = mlxglm("doctor").stdout
    assert all(words in report for words in ("Back end", "Kernel", "read mode", "all 9 greedy tokens"))
    wrong = shutil.copytree(CHECKPOINTS["mini-g64"], tmp_path / "model")
    config = json.loads((wrong / "config.json").read_text()) | {"routed_scaling_factor": 500}
    (wrong / "config.json").write_text(json.dumps(config))
    assert "FAILED" in mlxglm("doctor", wrong, "--backend", "reference", code=1).stdout


def test_bench_accounts_for_a_tokens_time():
    flags = ["--json", "--prompt-tokens", "16", "--max-tokens", "4", "--expert-slots", "20"]
    result = json.loads(mlxglm("bench", "demo", *flags).stdout)
    assert 0 < result["hit_rate"] < 1
    assert list(result["token_seconds"]) == ["read_wait", "experts", "attention", "host"]
    assert min(result["token_seconds"].values()) >= 0 < result["share_of_disk_limit"]
    origins = [
        json.loads(mlxglm("fit", *m, "--json", "--ssd-gbps", 5).stdout)["compute"] for m in (["demo"], ["--ram=64G"])
    ]
    assert ["bench" in origin for origin in origins] == [True, False]


def test_the_parts_of_a_tokens_time_add_up(monkeypatch):
    """Only these calls move the clock."""
    now = [0.0]

    def taking(seconds, owner, name):
        function = getattr(owner, name)

        def call(*arguments, **keywords):
            now[0] += seconds
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    def wait_once_in_each_layer(visit):
        now[0] += 8
        visit._store.counters.wait_seconds += 8
        close(visit)

    close = LayerVisit.close
    monkeypatch.setattr(LayerVisit, "close", wait_once_in_each_layer)
    for seconds, owner, name in ((1, Layer, "attend"), (2, Layer, "feed_forward"), (4, Glm, "head")):
        taking(seconds, owner, name)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("mlxglm.model.sweep.is_lazy", lambda _: False)
    monkeypatch.setattr(bench_run, "measure_disk", lambda *_, **__: DiskRate(1e9, "buffered"))
    monkeypatch.setattr(bench_run, "time_arithmetic", lambda loaded: (1, 1))
    launch = Launch(CHECKPOINTS["mini-g64"], Settings(mtp="off", num_draft_tokens=0), tokenizer())
    result = bench_run.measure(*launch, 16, 4)
    assert result["token_seconds"] == {"read_wait": 5 * 8, "experts": 6 * 2, "attention": 6 * 1, "host": 4}
    assert sum(result["token_seconds"].values()) == pytest.approx(1 / result["decode_tokens_per_second"])


def test_cache_warm_list_and_clear(tmp_path):
    case, where = CASES["tool_add"], ["--cache-dir", tmp_path / "cache"]
    body = json.dumps({"messages": case["messages"], "tools": case["tools"], "enable_thinking": True}, indent=1)
    (tmp_path / "request.JSON").write_bytes(b"\xef\xbb\xbf" + body.replace("\n", "\r\n").encode())
    (tmp_path / "system.txt").write_text("You are a helpful assistant.")
    assert "Pinned 220 tokens" in mlxglm("cache", "warm", "demo", tmp_path / "request.JSON", *where).stdout
    assert "Pinned 9 tokens" in mlxglm("cache", "warm", "demo", tmp_path / "system.txt", *where).stdout
    assert "prompts: 2" in mlxglm("cache", "list", *where).stdout

    with started([*MLXGLM, "serve", "demo", "--port", 0, *where]) as server:
        reply = complete(url_of(server), prompt=case["prompt"], temperature=0)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 219
    (tmp_path / "cache" / "mine.txt").write_text("not ours")
    mlxglm("cache", "clear", *where)
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate /no/such/folder --prompt hi", "is not a folder"),
        ("generate . --prompt hi", "config.json"),
        ("generate someone/model --prompt hi", "mlxglm download someone/model"),
        ("generate demo --prompt hi --memory-budget 100MB", "--memory-budget 1GiB"),
        ("generate demo --prompt hi --ctx 4", "no room for a reply"),
        ("fit --ram lots", "such as 25GiB"),
        ("fit --mtp maybe", "auto, on, off"),
        ("fit --batch 0", "--batch must be"),
        ("fit demo --ctx 5000", "limit of 4096"),
        ("fit --ssd-gbps nan", "--ssd-gbps"),
        ("worker demo", "mlx.launch"),
        ("cache warm demo missing.json", "Cannot read missing.json"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, tmp_path):
    result = mlxglm(*arguments.split(), code=1, cwd=tmp_path)
    assert result.stderr.count("Error: ") == 1
    assert message in result.stderr


def test_a_server_whose_log_is_closed_goes_on():
    with started([*MLXGLM, "serve", "demo", "--port", 0, "--no-disk-cache"]) as server:
        url = url_of(server)
        server.stderr.close()
        for name in ("hello", "identity", "hello"):
            reply = complete(url, prompt=CASES[name]["prompt"], temperature=0, max_tokens=50)
            assert reply["choices"][0]["text"] == CASES[name]["output_text"]


def test_a_port_in_use_is_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        stderr = mlxglm("serve", "demo", "--port", taken.getsockname()[1], code=1).stderr
    assert "--port" in stderr
    assert "Loading" not in stderr
