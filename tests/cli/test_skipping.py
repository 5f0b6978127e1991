"""`--skip-below` on each command."""

import json
import logging
import re
import urllib.request

import pytest

from mlxglm.engine.request import Request
from mlxglm.errors import SettingsError
from tests.cli.running import complete, url_of
from tests.cli.test_arguments import invoke
from tests.cli.test_several_macs import ring
from tests.engines import GREEDY, engine_of, run

COMMANDS = ["serve demo", "chat demo", "generate demo -p Hi", "batch demo a b", "bench demo", "fit", "launch codex"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_threshold_outside_0_to_1_is_refused(command):
    for value in ("-0.1", "1.5", "nan", "inf"):
        with pytest.raises(SettingsError, match=f"--skip-below must be .* from 0 to 1.* not {value}"):
            invoke(*command.split(), "--skip-below", value)


def test_generate_says_that_it_skips(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mlxglm")
    caplog.set_level(logging.INFO, "mlxglm.prompt_cache.cache")  # The command changes it, and this puts it back.
    monkeypatch.setattr("mlxglm.cli.startup.exit_on_stop_signals", lambda: None)  # They are pytest's.
    command = "generate demo -p Hello! --json --max-tokens 4 --expert-slots 4 --no-disk-cache --skip-below 0.5"
    stats = json.loads(invoke(*command.split()).stdout)["stats"]
    assert stats["skip_below"] == 0.5 and stats["expert_skips"] > 0
    assert "skipping uncached experts below 0.5" in caplog.text


def test_launch_passes_it_to_the_server(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "mlxglm")
    monkeypatch.setattr("mlxglm.agents.server.probe", lambda port, key: None)
    invoke("launch", "codex", "--print", "--model", "demo", "--skip-below", "0.1")
    assert re.search(r"mlxglm serve demo .*--skip-below=0\.1\b", caplog.text)


def test_fit_forecasts_it_and_names_the_source():
    def fit(*flags):
        return invoke("fit", "--ram", "32GB", "--ssd-gbps", "6.5", "--expert-slots", "0", *flags).stdout

    exact, skipping, most = (json.loads(fit("--json", "--skip-below", threshold)) for threshold in ("0", "0.12", "1"))
    assert "skipping" not in exact and most["skipping"]["reads_skipped"] == 6 / 8
    assert skipping["forecast"]["first_token_seconds"] == exact["forecast"]["first_token_seconds"]
    slow, fast = (each["forecast"]["tokens_per_second"] for each in (exact, skipping))
    assert slow[0] < 0.43 < slow[1] < fast[0] < 0.91 < fast[1]  # what colibri-poc measured, with almost no hits
    assert "saves 60% of the reads, from the shares that colibri-poc published" in fit("--skip-below", "0.12")


def test_a_ring_without_cached_experts_skips_as_one_mac_does_and_the_server_reports_it(tmp_path):
    flags = ["--expert-slots", 0, "--num-draft-tokens", 0]
    with engine_of(expert_slots=0, num_draft_tokens=0, skip_below=0.2) as engine:
        alone = run(engine, Request([5, 6, 7], 8, GREEDY, top_logprobs=0))
    with ring(tmp_path, 2, flags=flags, serve_flags=["--skip-below", 0.2]) as processes:
        url = url_of(processes[0])
        reply = complete(url, prompt=[5, 6, 7], temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
        get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        stats, metrics, page = (get(f"{url}/{route}").read().decode() for route in ("stats", "metrics", "page/state"))
    skips, stats = alone.stats.expert_skips, json.loads(stats)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [token.logprob for token in alone.sequence.log]
    assert stats["skip_below"] == 0.2 and stats["totals"]["expert_skips"] == skips > 0
    assert stats["totals"]["expert_misses"] == alone.stats.expert_misses
    assert "mlxglm_skip_below 0.2\n" in metrics and f"mlxglm_expert_skips_total {skips}.0\n" in metrics
    assert json.loads(page)["skipping"] == {"below": 0.2, "expert_skips": skips}
