"""Drafting and batching change speed and nothing else."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from mlxglm.engine.request import Request, Sampling
from mlxglm.engine.speculative.cost_model import CostModel
from mlxglm.errors import RequestError, SettingsError
from tests.engines import assert_case, case_request, engine_of, run, run_together
from tests.expected import LONG_BACKENDS, LONG_FIXTURES, cases
from tests.paths import CHECKPOINTS

DRAFTING = {
    "depth 1": {"mtp": "on", "draft_kind": "mtp", "num_draft_tokens": 1},
    "depth 2": {"mtp": "on", "draft_kind": "mtp", "num_draft_tokens": 2},
    "depth 3": {"mtp": "on", "draft_kind": "mtp"},
    "ngram": {"draft_kind": "ngram"},
}
SHALLOW = ("depth 1", "depth 2")


@pytest.mark.parametrize("fixture", LONG_FIXTURES)
@pytest.mark.parametrize("backend", LONG_BACKENDS)
def test_plain_greedy_tokens_match_transformers(fixture, backend):
    with engine_of(fixture, backend=backend, mtp="on", num_draft_tokens=0) as engine:
        for name in cases(fixture):
            result = run(engine, case_request(name, fixture))
            assert_case(result, name, fixture)
            assert result.stats.drafted == 0


@pytest.mark.parametrize("fixture", LONG_FIXTURES)
@pytest.mark.parametrize(
    "drafting", [pytest.param(name, marks=[pytest.mark.slow] * (name in SHALLOW)) for name in DRAFTING]
)
def test_drafts_change_no_token(fixture, drafting, monkeypatch):
    monkeypatch.setattr(CostModel, "cost", lambda self, draft: 0.0)  # Unlikely drafts too, so that some are rejected.
    with engine_of(fixture, **DRAFTING[drafting]) as engine:
        for name in cases(fixture):
            assert_case(run(engine, case_request(name, fixture)), name, fixture)
        totals = engine.totals()
    assert 0 < totals.accepted < totals.drafted
    assert totals.accepted > (10 if drafting == "ngram" else 200)


@pytest.mark.parametrize("fixture", LONG_FIXTURES)
@pytest.mark.parametrize("mtp", [pytest.param("off", marks=pytest.mark.slow), "on"])
def test_mixed_batches_change_no_token(fixture, mtp):
    with engine_of(fixture, mtp=mtp, batch=5, expert_slots=20) as engine:
        results = run_together(engine, [case_request(name, fixture) for name in cases(fixture)])
    for name, result in zip(cases(fixture), results, strict=True):
        assert_case(result, name, fixture)
    assert any(result.stats.accepted for result in results) == (mtp == "on")


def test_a_seeded_reply_with_penalties_is_the_same_with_drafts_and_in_a_batch():
    requests = [
        case_request("story", max_tokens=40, sampling=Sampling(1.2, seed=seed, frequency_penalty=0.5, top_p=0.95))
        for seed in range(3)
    ]
    with engine_of(mtp="off") as engine:
        plain = [run(engine, request).ids for request in requests]
    with engine_of(mtp="on", batch=3) as engine:
        drafted = run_together(engine, requests)
    assert [result.ids for result in drafted] == plain
    assert len({tuple(ids) for ids in plain}) == 3
    assert all(result.stats.accepted > 0 for result in drafted)


def test_limits_and_stop_ids_cut_inside_an_accepted_run():
    expected = cases("mini-g64")["identity"]["output_ids"]
    with engine_of(mtp="on") as engine:
        for count in range(1, 7):
            limited = run(engine, case_request("identity", max_tokens=count))
            stopped = run(engine, case_request("identity", stop_ids=frozenset({expected[count]})))
            assert (limited.ids, limited.reason) == (expected[:count], "length")
            assert (stopped.ids, stopped.reason) == (expected[:count], "stop")
        assert engine.totals().accepted > 10


def test_a_reply_runs_to_the_end_of_the_context_and_no_further():
    with engine_of(mtp="on", context_length=30) as engine:
        result = run(engine, case_request("count_across_topk", max_tokens=10**9))
        assert (len(result.ids), result.reason) == (15, "length")
        for prompt, message in (([], "empty"), ([1] * 30, "no room"), ([2112], "from 0 to 2111"), ([-1], "from 0")):
            with pytest.raises(RequestError, match=message):
                run(engine, Request(prompt))


def test_without_an_mtp_layer_on_is_an_error_and_auto_says_so(tmp_path, caplog):
    folder = shutil.copytree(CHECKPOINTS["mini-g64"], tmp_path / "model", ignore=shutil.ignore_patterns("out-mtp-*"))
    with pytest.raises(SettingsError, match="no MTP layer"):
        engine_of(folder, mtp="on")
    with engine_of(folder, mtp="auto") as engine:
        assert_case(run(engine, case_request("hello")), "hello")
    assert "Going without MTP: this checkpoint has no MTP layer" in caplog.text


def test_the_broken_int4_mtp_layer_is_not_used(tmp_path, caplog):
    folder = shutil.copytree(CHECKPOINTS["mini-g64"], tmp_path / "model")
    tensors, name = load_file(folder / "out-mtp-00000.safetensors"), "model.layers.6.eh_proj.weight"
    save_file(tensors | {name: tensors[name][::2].copy()}, folder / "out-mtp-00000.safetensors")
    with pytest.raises(SettingsError, match="broken int4"):
        engine_of(folder, mtp="on")
    with engine_of(folder) as engine:
        assert not engine.plan.mtp
    assert "broken int4" in caplog.text
