"""The tiny test model in the layout that mlx-lm writes, with mixed bit widths."""

import json
import shutil
from pathlib import Path

import mlx.core as mx

from mlxglm.formats import names
from mlxglm.formats.config import parse_config
from mlxglm.hub.locate import DEMO_FOLDER

SHARDS = 7
DEFAULT = {"group_size": 64, "bits": 4}
OVERRIDES = {
    "embed_tokens": {"group_size": 64, "bits": 8},
    "lm_head": {"group_size": 128, "bits": 6},
    "o_proj": {"group_size": 32, "bits": 5},
    "indexer.wk": {"group_size": 64, "bits": 8},
    "layers.2.mlp.switch_mlp.down_proj": {"group_size": 32, "bits": 6},
    "layers.3.mlp.switch_mlp.gate_proj": {"group_size": 64, "bits": 3},
    "layers.4.mlp.switch_mlp.up_proj": {"group_size": 128, "bits": 8},
    "layers.5.mlp.shared_experts.up_proj": {"group_size": 32, "bits": 2},
}
RAW_CONFIG = json.loads((DEMO_FOLDER / "config.json").read_text())
CONFIG = parse_config(RAW_CONFIG)


def write_mlx_layout(folder: Path, mtp=False, overrides=OVERRIDES) -> None:
    tensors, quantization = {}, DEFAULT | {"mode": "affine"}
    for name, value in _as_modules(_demo_weights(mtp), mtp).items():
        module = name.removesuffix(".weight")
        # MLX has no group size that divides `embed_q`'s width of 48.
        if value.ndim == 1 or names.is_router(name) or module.endswith("embed_q"):
            tensors[name] = value if "e_score" in name else value.astype(mx.bfloat16)
            continue
        scheme = next((scheme for suffix, scheme in overrides.items() if module.endswith(suffix)), DEFAULT)
        if scheme is not DEFAULT:
            quantization[module] = scheme
        parts = mx.quantize(value.astype(mx.bfloat16), **scheme)
        tensors |= dict(zip((name, f"{module}.scales", f"{module}.biases"), parts, strict=True))

    _write_side_files(folder, {"quantization": quantization, "quantization_config": quantization})
    weight_map = {}
    for n in range(SHARDS):  # Dealt round, so that the nine tensors of an expert lie in different shards.
        shard = {name: tensors[name] for name in sorted(tensors)[n::SHARDS]}
        file = f"model-{n + 1:05}-of-{SHARDS:05}.safetensors"
        mx.save_safetensors(str(folder / file), shard, metadata={"format": "mlx"})
        if (folder / file).read_bytes()[0] % 2 == 0:  # MLX pads nothing. Make sure of the hard case, odd offsets.
            mx.save_safetensors(str(folder / file), shard, metadata={"format": "mlx", "odd": ""})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_dequantized(source: Path, folder: Path) -> None:
    """The weights of `write_mlx_layout` in float32, under the official names: no stacks, and one `kv_b_proj`."""
    c, tensors = CONFIG, _load(source)
    quantization = json.loads((source / "config.json").read_text())["quantization"]
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scales, biases = (tensors.pop(f"{module}.{part}").astype(mx.float32) for part in ("scales", "biases"))
        name = f"{module}.weight"
        tensors[name] = mx.dequantize(tensors[name], scales, biases, **quantization.get(module, DEFAULT))
    plain = {}
    for name, value in tensors.items():
        if "switch_mlp" in name:
            plain |= {name.replace("switch_mlp", f"experts.{e}"): value[e] for e in range(c.experts)}
        elif "embed_q" in name:
            halves = [value.swapaxes(1, 2).astype(mx.float32), tensors[name.replace("embed_q", "unembed_out")]]
            plain[name.replace("embed_q", "kv_b_proj")] = mx.concatenate(halves, axis=1).reshape(-1, c.kv_rank)
        elif "unembed_out" not in name:
            plain[name] = value.astype(mx.float32)
    _write_side_files(folder, {})
    mx.save_safetensors(str(folder / "model.safetensors"), plain)


def _load(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in mx.load(str(path)).items()}


def _demo_weights(mtp):
    """mlx-lm drops the MTP layer."""
    c, tensors, weights = CONFIG, _load(DEMO_FOLDER), {}
    shapes = names.main_shapes(c) | names.indexer_shapes(c) | (names.mtp_shapes(c) if mtp else {})
    for layer in (*c.moe_layers, *[c.layers] * mtp):
        for expert in range(c.experts):
            shapes |= names.expert_shapes(c, layer, expert)
    for name, shape in shapes.items():
        value = tensors[name]
        if (scales := tensors.get(f"{name}.qs")) is not None:
            is_int8 = value.size == shape[0] * shape[1]
            codes = value.view(mx.int8) if is_int8 else mx.stack([value & 15, value >> 4], axis=1).astype(mx.int8) - 8
            value = codes.reshape(scales.size, -1) * scales[:, None]
        weights[name] = value.reshape(shape)
    return weights


def _as_modules(weights, mtp):
    c = CONFIG
    for layer in range(c.layers + mtp):
        at = names.layer_prefix(layer)
        kv_b = weights.pop(f"{at}self_attn.kv_b_proj.weight").reshape(c.heads, -1, c.kv_rank)
        weights[f"{at}self_attn.embed_q.weight"] = mx.contiguous(kv_b[:, : c.nope_dim].swapaxes(1, 2))
        weights[f"{at}self_attn.unembed_out.weight"] = mx.contiguous(kv_b[:, c.nope_dim :])
        for projection in ("gate_proj", "up_proj", "down_proj") if layer in (*c.moe_layers, c.layers) else ():
            experts = [weights.pop(f"{at}mlp.experts.{e}.{projection}.weight") for e in range(c.experts)]
            weights[f"{at}mlp.switch_mlp.{projection}.weight"] = mx.stack(experts)
    return weights


def _write_side_files(folder, changes):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(DEMO_FOLDER / name, folder)
    config = {key: value for key, value in RAW_CONFIG.items() if key != "quantization_config"}
    (folder / "config.json").write_text(json.dumps(config | changes))
