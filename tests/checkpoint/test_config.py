import json

import pytest

from mlxglm.errors import CheckpointError
from mlxglm.formats.config import parse_config, read_json_object
from tests.paths import FIXTURES

TEXT = (FIXTURES / "glm-5.2-config.json").read_text()
RAW = json.loads(TEXT)


def without(*keys):
    return {key: value for key, value in RAW.items() if key not in keys}


def test_the_official_config_and_its_traps():
    c = parse_config(RAW)
    assert (c.nope_dim, c.rope_dim, c.value_dim, c.latent_dim) == (192, 64, 256, 576)
    assert c.rope_theta == 8e6 and isinstance(c.rope_theta, float)
    assert c.moe_layers == tuple(range(3, 78))
    assert c.indexer_layers == (0, 1, 2, *range(6, 78, 4))
    assert parse_config(RAW | {"head_dim": 64}) == c


def test_other_spellings_of_the_same_geometry():
    c = parse_config(RAW)
    pattern = "".join(kind[0].upper() for kind in RAW["indexer_types"])
    assert parse_config(without("indexer_types", "mlp_layer_types")) == c
    assert parse_config(without("indexer_types", "index_topk_freq") | {"index_topk_pattern": pattern}) == c
    assert parse_config(without("rope_parameters") | {"rope_theta": 8000000}) == c


def test_an_absent_index_topk_is_2048_and_only_zero_is_off():
    assert parse_config(without("index_topk")).index_topk == 2048
    assert parse_config(RAW | {"index_topk": None}).index_topk == 2048
    assert parse_config(RAW | {"index_topk": 0}).index_topk == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "deepseek_v3"}, "deepseek_v3.*mlxglm download"),
        ({"hidden_size": "6144"}, "hidden_size"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_experts_per_tok": 257}, "num_experts_per_tok"),
        ({"index_topk": -1}, "index_topk"),
        ({"index_topk": True}, "index_topk"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "unscaled RoPE"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"n_group": 8}, "n_group"),
        ({"indexer_types": ["full"]}, "indexer_types"),
        ({"indexer_types": ["shared"] * 78}, "layer 0"),
        ({"mlp_layer_types": ["dense"] * 78}, "no layer"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_key(change, message):
    with pytest.raises(CheckpointError, match=rf"config\.json.*{message}"):
        parse_config(RAW | change)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert read_json_object(tmp_path / "config.json") == RAW


@pytest.mark.parametrize("data", [b"", b"{", b"[]", b"\xff\xff\xff", b"[" * 100_000], ids=range(5))
def test_bad_json_names_the_file(tmp_path, data):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"config\.json .*Repair"):
        read_json_object(tmp_path / "config.json")
