"""The model's geometry, from config.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxglm.errors import CheckpointError, reporting
from mlxglm.system.stalls import before_opening

MODEL_TYPE = "glm_moe_dsa"
MAX_LAYERS = 1024
MAX_EXPERTS = 4096
NAME_THE_FOLDER = "Name the folder that holds the model, or run `mlxglm download`."

# The forward pass implements these values only. An absent key means the same.
_FIXED = {
    "attention_bias": False,
    "hidden_act": "silu",
    "indexer_rope_interleave": True,
    "n_group": 1,
    "norm_topk_prob": True,
    "rope_interleave": True,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    layers: int  # without the MTP layer, whose number this is
    moe_layers: tuple[int, ...]
    dense_width: int
    expert_width: int
    shared_width: int
    experts: int
    experts_per_token: int
    routed_scale: float
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    rope_theta: float
    norm_eps: float
    index_heads: int
    index_dim: int
    index_topk: int  # 0 turns sparse attention off
    indexer_layers: tuple[int, ...]  # the others reuse the choice of the nearest earlier one
    max_positions: int

    @property
    def latent_dim(self) -> int:
        return self.kv_rank + self.rope_dim

    def fingerprint(self) -> bytes:
        """The config as canonical JSON. Saved prompts are found by its hash, so its keys must never change."""
        fields = {"sparse_layers" if name == "moe_layers" else name: value for name, value in vars(self).items()}
        return json.dumps(fields, sort_keys=True).encode()


GLM_5_2 = Config(
    vocab=154880,
    hidden=6144,
    layers=78,
    moe_layers=tuple(range(3, 78)),
    dense_width=12288,
    expert_width=2048,
    shared_width=2048,
    experts=256,
    experts_per_token=8,
    routed_scale=2.5,
    heads=64,
    q_rank=2048,
    kv_rank=512,
    nope_dim=192,
    rope_dim=64,
    value_dim=256,
    rope_theta=8e6,
    norm_eps=1e-5,
    index_heads=32,
    index_dim=128,
    index_topk=2048,
    indexer_layers=(0, 1, *range(2, 78, 4)),
    max_positions=1048576,
)


def parse_json_object(data: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name} is not valid JSON ({error}). Repair it or fetch it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} must hold a JSON object. Repair it or fetch it again.")
    return value


def read_json_object(path: Path) -> dict[str, Any]:
    with reporting(CheckpointError, f"Cannot read {path}", NAME_THE_FOLDER):
        before_opening(path)
        return parse_json_object(path.read_bytes(), str(path))


def read_optional_json(path: Path) -> dict[str, Any]:
    """A side file, or an empty object if it is absent, as it often is from converted checkpoints."""
    return read_json_object(path) if path.exists() else {}


def parse_config(raw: Mapping[str, Any], name: str = "config.json") -> Config:
    if raw.get("model_type") != MODEL_TYPE:
        raise CheckpointError(
            f"{name} has model_type {raw.get('model_type')!r}, but mlxglm runs only {MODEL_TYPE!r} (GLM-5.2). "
            "Run `mlxglm download` to get it."
        )
    try:
        return config_from(raw)
    except ValueError as error:
        raise CheckpointError(f"{name}: {error}. Restore the file that came with the checkpoint.") from None


def config_from(raw: Mapping[str, Any]) -> Config:
    """Raises ValueError, which names the key of config.json that is wrong."""
    rope = raw.get("rope_parameters") or raw
    if not isinstance(rope, Mapping) or rope.get("rope_type", "default") != "default" or raw.get("rope_scaling"):
        raise ValueError("only unscaled RoPE is supported")
    for key, value in _FIXED.items():
        if raw.get(key) not in (None, value):
            raise ValueError(f"{key} is {raw[key]!r}, but only {value!r} is supported")

    layers = _count(raw, "num_hidden_layers", most=MAX_LAYERS)
    experts = _count(raw, "n_routed_experts", most=MAX_EXPERTS)
    expert_width = _count(raw, "moe_intermediate_size")
    return Config(
        vocab=_count(raw, "vocab_size"),
        hidden=_count(raw, "hidden_size"),
        layers=layers,
        moe_layers=_moe_layers(raw, layers),
        dense_width=_count(raw, "intermediate_size"),
        expert_width=expert_width,
        shared_width=expert_width * _count(raw, "n_shared_experts", default=1),
        experts=experts,
        experts_per_token=_count(raw, "num_experts_per_tok", most=experts),
        routed_scale=_positive(raw, "routed_scaling_factor"),
        heads=_count(raw, "num_attention_heads"),
        q_rank=_count(raw, "q_lora_rank"),
        kv_rank=_count(raw, "kv_lora_rank"),
        nope_dim=_count(raw, "qk_nope_head_dim"),
        rope_dim=_count(raw, "qk_rope_head_dim"),
        value_dim=_count(raw, "v_head_dim"),
        rope_theta=_positive(rope, "rope_theta"),
        norm_eps=_positive(raw, "rms_norm_eps"),
        index_heads=_count(raw, "index_n_heads", default=32),
        index_dim=_count(raw, "index_head_dim", default=128),
        index_topk=_count(raw, "index_topk", default=2048, least=0),
        indexer_layers=_indexer_layers(raw, layers),
        max_positions=_count(raw, "max_position_embeddings", least=2),
    )


def _count(raw: Mapping[str, Any], key: str, *, default: int | None = None, least: int = 1, most: int = 2**30) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} must be a whole number from {least} to {most}, not {value!r}")
    return value


def _positive(raw: Mapping[str, Any], key: str) -> float:
    value = raw.get(key)
    if not isinstance(value, int | float) or not 0 < value < 1e30:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return float(value)


def _layers_marked(raw: Mapping[str, Any], key: str, layers: int, yes: str, no: str) -> tuple[int, ...]:
    marks = raw[key]
    if not isinstance(marks, list | str) or len(marks) < layers or any(mark not in (yes, no) for mark in marks):
        raise ValueError(f"{key} must say {yes!r} or {no!r} for each of the {layers} layers")
    return tuple(layer for layer in range(layers) if marks[layer] == yes)


def _moe_layers(raw: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    if raw.get("mlp_layer_types"):
        moe = _layers_marked(raw, "mlp_layer_types", layers, "sparse", "dense")
    else:
        moe = tuple(range(_count(raw, "first_k_dense_replace", least=0), layers))
    if not moe:
        raise ValueError("no layer has routed experts")
    return moe


def _indexer_layers(raw: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    if raw.get("indexer_types"):
        full = _layers_marked(raw, "indexer_types", layers, "full", "shared")
    elif raw.get("index_topk_pattern"):
        full = _layers_marked(raw, "index_topk_pattern", layers, "F", "S")
    else:
        offset = _count(raw, "index_skip_topk_offset", default=2, least=0)
        period = _count(raw, "index_topk_freq", default=1)
        full = tuple(layer for layer in range(layers) if max(layer - offset + 1, 0) % period == 0)
    if 0 not in full:
        raise ValueError("layer 0 must have a full indexer, since there is no earlier one to share")
    return full
