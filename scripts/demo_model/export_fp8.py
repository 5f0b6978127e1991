"""Writes trained weights in the layout of the official GLM-5.2-FP8 checkpoint."""

import argparse
import json
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from chat_format import Json
from network import Geometry, Weights
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

BLOCK = 128
UNQUANTIZED = ("embed_tokens", "lm_head", "mlp.gate.weight", "eh_proj", "weights_proj")


def to_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 values and the multiplier of each 128x128 block; blocks at the edges may be partial."""
    rows, columns = weight.shape
    blocks = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = blocks.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scale = blocks.abs().amax((1, 3)) / torch.finfo(torch.float8_e4m3fn).max
    values = (blocks / scale[:, None, :, None]).flatten(2).flatten(0, 1)[:rows, :columns]
    return values.contiguous().to(torch.float8_e4m3fn), scale


def split_experts(weights: Weights) -> Weights:
    out: Weights = {}
    for name, value in weights.items():
        if ".experts." in name:
            out |= {name.replace(".experts.", f".experts.{e}."): matrix for e, matrix in enumerate(value)}
        else:
            out[name] = value
    return out


def make_config(g: Geometry, eos: list[int]) -> Json:
    """The keys of GLM-5.2's config.json. As there, `head_dim` is the nope size and not the RoPE size."""
    return {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "attention_bias": False,
        "attention_dropout": 0.0,
        "dtype": "bfloat16",
        "eos_token_id": eos,
        "ep_size": 1,
        "first_k_dense_replace": g.dense_layers,
        "head_dim": g.nope,
        "hidden_act": "silu",
        "hidden_size": g.hidden,
        "index_head_dim": g.index_dim,
        "index_n_heads": g.index_heads,
        "index_share_for_mtp_iteration": True,
        "index_skip_topk_offset": g.index_offset,
        "index_topk": g.index_topk,
        "index_topk_freq": g.index_freq,
        "index_topk_pattern": None,
        "indexer_rope_interleave": True,
        "indexer_types": ["full" if kind == "F" else "shared" for kind in g.schedule],
        "initializer_range": 0.02,
        "intermediate_size": g.dense_width,
        "kv_lora_rank": g.kv_rank,
        "max_position_embeddings": g.context,
        "mlp_layer_types": ["dense" if i < g.dense_layers else "sparse" for i in range(g.layers)],
        "model_type": "glm_moe_dsa",
        "moe_intermediate_size": g.expert_width,
        "moe_layer_freq": 1,
        "moe_router_dtype": "float32",
        "n_group": 1,
        "n_routed_experts": g.experts,
        "n_shared_experts": g.shared_experts,
        "norm_topk_prob": True,
        "num_attention_heads": g.heads,
        "num_experts_per_tok": g.experts_per_token,
        "num_hidden_layers": g.layers,
        "num_key_value_heads": g.heads,
        "num_nextn_predict_layers": 1,
        "pad_token_id": eos[0],
        "pretraining_tp": 1,
        "q_lora_rank": g.q_rank,
        "qk_head_dim": g.nope + g.rope,
        "qk_nope_head_dim": g.nope,
        "qk_rope_head_dim": g.rope,
        "rms_norm_eps": g.eps,
        "rope_interleave": True,
        "rope_parameters": {"rope_theta": int(g.theta), "rope_type": "default"},
        "routed_scaling_factor": g.routed_scale,
        "scoring_func": "sigmoid",
        "tie_word_embeddings": False,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "transformers_version": "5.12.0",
        "use_cache": True,
        "v_head_dim": g.value,
        "vocab_size": g.vocab,
    }


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_weights(weights: Weights, out: Path, shard_bytes: int) -> list[str]:
    """Writes the shards and their index, and returns the modules left unquantized.

    Shards are cut by size in name order, so one layer, and even one expert, can span two of them.
    """
    shards: list[Weights] = [{}]
    kept: list[str] = []
    for name, value in sorted(split_experts(weights).items()):
        if sum(t.nbytes for t in shards[-1].values()) >= shard_bytes:
            shards.append({})
        if value.ndim == 2 and not any(part in name for part in UNQUANTIZED):
            shards[-1][name], shards[-1][name + "_scale_inv"] = to_fp8(value)
        else:
            shards[-1][name] = value.to(torch.float32 if "e_score" in name else torch.bfloat16).contiguous()
            # The official list calls indexer.weights_proj by another name.
            kept.append(name.removesuffix(".weight").replace("indexer.weights_proj", "indexers_proj"))
    weight_map: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        file = f"model-{i:05d}-of-{len(shards):05d}.safetensors"
        save_file(shard, out / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    total = sum(t.nbytes for shard in shards for t in shard.values())
    write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
    return kept


def export(g: Geometry, weights: Weights, tokenizer_path: Path, out: Path, shard_bytes: int = 2_000_000) -> None:
    out.mkdir(parents=True, exist_ok=True)
    kept = write_weights(weights, out, shard_bytes)
    tokenizer = Tokenizer.from_file(str(tokenizer_path))
    end, user, observation = (tokenizer.get_vocab()[t] for t in ("<|endoftext|>", "<|user|>", "<|observation|>"))
    # Each file holds only part of the stop tokens: their union is the right set.
    config = make_config(g, [end, observation])
    config["quantization_config"] = {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": kept,
    }
    write_json(out / "config.json", config)
    generation = {"eos_token_id": [user], "pad_token_id": end, "temperature": 1.0, "top_p": 0.95}
    write_json(out / "generation_config.json", generation)
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    tokenizer_config = {
        "backend": "tokenizers",
        "clean_up_tokenization_spaces": False,
        "eos_token": "<|endoftext|>",
        "extra_special_tokens": special,
        "model_max_length": g.context,
        "pad_token": "<|endoftext|>",
        "padding_side": "left",
        "tokenizer_class": "TokenizersBackend",
    }
    write_json(out / "tokenizer_config.json", tokenizer_config)
    shutil.copyfile(tokenizer_path, out / "tokenizer.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="the output of train.py")
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    export(Geometry(), load_file(args.weights), args.tokenizer, args.out)
