"""GLM-5.2's real geometry, from headers alone. The tensor table is written out here, apart from `names.py`."""

import json
from math import prod
from pathlib import Path

import pytest

from mlxglm.formats.safetensors_folder import assemble_folder
from mlxglm.formats.shards import collector_paused, parse_shard
from mlxglm.hub.download import known_flaws
from tests.paths import FIXTURES

RAW = json.loads((FIXTURES / "glm-5.2-config.json").read_text())
ATTENTION = {
    "q_a_proj": (2048, 6144),
    "q_b_proj": (16384, 2048),
    "kv_a_proj_with_mqa": (576, 6144),
    "kv_b_proj": (28672, 512),
    "o_proj": (6144, 16384),
}
INDEXER = {"wq_b": (4096, 2048), "wk": (128, 6144), "weights_proj": (32, 6144)}
NORMS = {
    "input_layernorm": 6144,
    "post_attention_layernorm": 6144,
    "self_attn.q_a_layernorm": 2048,
    "self_attn.kv_a_layernorm": 512,
}


def matrix(name, rows, cols, encoding):
    yield "U8", f"{name}.weight", [rows * cols // (1 if encoding == "int8" else 2)]
    yield "F32", f"{name}.weight.qs", [rows * cols // 64 if encoding == "g64" else rows]


def layer(n, encoding):
    at = f"model.layers.{n}"
    for name, shape in ATTENTION.items():
        yield from matrix(f"{at}.self_attn.{name}", *shape, encoding)
    for name, width in NORMS.items():
        yield "F32", f"{at}.{name}.weight", [width]
    mlps, width = ["mlp"], 12288
    if n >= 3:
        mlps, width = ["mlp.shared_experts", *(f"mlp.experts.{e}" for e in range(256))], 2048
        yield "F32", f"{at}.mlp.gate.weight", [256, 6144]
        yield "F32", f"{at}.mlp.gate.e_score_correction_bias", [256]
    for mlp in mlps:
        yield from matrix(f"{at}.{mlp}.gate_proj", width, 6144, encoding)
        yield from matrix(f"{at}.{mlp}.up_proj", width, 6144, encoding)
        yield from matrix(f"{at}.{mlp}.down_proj", 6144, width, encoding)


def mtp():
    yield from layer(78, "int8")
    yield from matrix("model.layers.78.eh_proj", 6144, 12288, "int8")
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        yield "F32", f"model.layers.78.{norm}.weight", [6144]


def indexer():
    for n in (0, 1, 2, *range(6, 78, 4)):
        at = f"model.layers.{n}.self_attn.indexer"
        for name, shape in INDEXER.items():
            yield from matrix(f"{at}.{name}", *shape, "int8")
        yield from (("F32", f"{at}.k_norm.{part}", [128]) for part in ("weight", "bias"))


def shard(name, table):
    entries, end = {}, 0
    for dtype, tensor, shape in sorted(table):
        nbytes = prod(shape) * (4 if dtype == "F32" else 1)
        entries[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + nbytes]}
        end += nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return parse_shard(Path(f"{name}.safetensors"), header, 8 + len(header) + end)


@collector_paused()
def full_size(encoding):
    ends = [*matrix("model.embed_tokens", 154880, 6144, "int8"), *matrix("lm_head", 154880, 6144, "int8")]
    shards = [shard(f"out-{n:05}", layer(n, encoding)) for n in range(78)]
    shards.append(shard("out-00078", [*ends, ("F32", "model.norm.weight", [6144])]))
    return assemble_folder(
        Path("full"), RAW, [*shards, shard("out-mtp-00000", mtp()), shard("out-idx-00000", indexer())]
    )


@pytest.mark.parametrize(
    ("encoding", "main", "main_resident", "resident", "everything", "expert"),
    [
        ("row", 373_766_611_456, 10_592_313_856, 10_877_286_144, 383_725_745_920, 18_874_368 + 40_960),
        ("g64", 419_282_314_240, 11_595_965_440, 11_880_937_728, 429_241_448_704, 18_874_368 + 2_359_296),
    ],
)
def test_the_published_byte_totals(encoding, main, main_resident, resident, everything, expert):
    checkpoint = full_size(encoding)
    sizes = {name: matrix.nbytes for name, matrix in checkpoint.matrices.items()}
    sizes |= {name: vector.extent.nbytes for name, vector in checkpoint.vectors.items()}
    indexer_bytes = sum(nbytes for name, nbytes in sizes.items() if ".indexer." in name)
    mtp_resident = sum(nbytes for name, nbytes in sizes.items() if ".layers.78." in name)
    routed = {n: sum(layout.used for layout in layouts) for n, layouts in checkpoint.expert_layouts.items()}

    assert len(checkpoint.tensors) == 118_478 + 168
    assert indexer_bytes == 197_183_616
    assert (mtp_resident, mtp_resident + routed[78]) == (284_972_288, 9_959_134_464)
    assert sum(sizes.values()) - indexer_bytes == resident == main_resident + mtp_resident
    assert main_resident + sum(routed[n] for n in range(3, 78)) == main
    assert resident + sum(routed.values()) == everything
    assert {(layout.used, len(layout.reads)) for layout in checkpoint.expert_layouts[40]} == {(expert, 2)}
    assert len(known_flaws(checkpoint)) == (encoding == "row")
