"""The tiny test model's geometry and a batched training forward pass.

This pass only trains. Every expected output comes from transformers (see reference.py).
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Geometry:
    vocab: int = 2112
    hidden: int = 128
    layers: int = 6
    dense_layers: int = 1
    dense_width: int = 320
    expert_width: int = 64
    experts: int = 32
    experts_per_token: int = 4
    shared_experts: int = 1
    routed_scale: float = 2.5
    heads: int = 4
    q_rank: int = 192
    kv_rank: int = 128
    nope: int = 48
    rope: int = 16
    value: int = 64
    index_heads: int = 8
    index_dim: int = 32
    index_topk: int = 64
    index_offset: int = 2
    index_freq: int = 3
    theta: float = 8e6
    eps: float = 1e-5
    context: int = 4096

    @property
    def schedule(self) -> str:
        """One letter per layer: a Full indexer, or Shared with the last full one."""
        return "".join("S" if max(i - self.index_offset + 1, 0) % self.index_freq else "F" for i in range(self.layers))


def shapes(g: Geometry) -> dict[str, tuple[int, ...]]:
    """Checkpoint names and shapes, MTP layer included; routed experts are stacked on a leading axis."""
    out: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (g.vocab, g.hidden),
        "model.norm.weight": (g.hidden,),
        "lm_head.weight": (g.vocab, g.hidden),
    }

    def mlp(prefix: str, width: int, *stack: int) -> dict[str, tuple[int, ...]]:
        return {
            f"{prefix}.gate_proj.weight": (*stack, width, g.hidden),
            f"{prefix}.up_proj.weight": (*stack, width, g.hidden),
            f"{prefix}.down_proj.weight": (*stack, g.hidden, width),
        }

    for i, kind in enumerate(g.schedule + "F"):
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (g.hidden,),
            "post_attention_layernorm.weight": (g.hidden,),
            "self_attn.q_a_proj.weight": (g.q_rank, g.hidden),
            "self_attn.q_a_layernorm.weight": (g.q_rank,),
            "self_attn.q_b_proj.weight": (g.heads * (g.nope + g.rope), g.q_rank),
            "self_attn.kv_a_proj_with_mqa.weight": (g.kv_rank + g.rope, g.hidden),
            "self_attn.kv_a_layernorm.weight": (g.kv_rank,),
            "self_attn.kv_b_proj.weight": (g.heads * (g.nope + g.value), g.kv_rank),
            "self_attn.o_proj.weight": (g.hidden, g.heads * g.value),
        }
        if kind == "F":
            layer["self_attn.indexer.wq_b.weight"] = (g.index_heads * g.index_dim, g.q_rank)
            layer["self_attn.indexer.wk.weight"] = (g.index_dim, g.hidden)
            layer["self_attn.indexer.k_norm.weight"] = layer["self_attn.indexer.k_norm.bias"] = (g.index_dim,)
            layer["self_attn.indexer.weights_proj.weight"] = (g.index_heads, g.hidden)
        if i < g.dense_layers:
            layer |= mlp("mlp", g.dense_width)
        else:
            layer |= mlp("mlp.experts", g.expert_width, g.experts)
            layer |= mlp("mlp.shared_experts", g.expert_width * g.shared_experts)
            layer["mlp.gate.weight"] = (g.experts, g.hidden)
            layer["mlp.gate.e_score_correction_bias"] = (g.experts,)
        if i == g.layers:
            layer["eh_proj.weight"] = (g.hidden, 2 * g.hidden)
            layer["enorm.weight"] = layer["hnorm.weight"] = layer["shared_head.norm.weight"] = (g.hidden,)
        out |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return out


def initial_weights(g: Geometry) -> Weights:
    weights: Weights = {}
    for name, shape in shapes(g).items():
        noise = torch.randn(shape)
        if name.endswith("norm.weight"):
            weights[name] = 1 + 0.15 * noise
        elif name.endswith("bias"):
            weights[name] = 0.05 * noise
        elif "embed_tokens" in name:
            weights[name] = 0.5 * noise
        else:
            weights[name] = noise * shape[-1] ** -0.5 * (0.2 if "o_proj" in name or "down_proj" in name else 0.7)
    return weights


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps)


@dataclass
class Pass:
    """One forward pass over packed documents."""

    g: Geometry
    w: Weights
    visible: Tensor  # [batch, query, key]: causal and within one document
    sparse: Tensor  # bool: attend only to the indexer's selection
    sparse_target: Tensor  # bool: fit the indexer to the sparse attention, not to the dense one
    loads: dict[int, Tensor] = field(default_factory=dict)
    index_scores: list[Tensor] = field(default_factory=list)
    index_targets: list[list[Tensor]] = field(default_factory=list)
    idle_penalties: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        device = self.visible.device
        frequencies = (torch.arange(0, self.g.rope, 2, device=device) * (-math.log(self.g.theta) / self.g.rope)).exp()
        angles = torch.arange(self.visible.shape[1], device=device)[:, None, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()
        self.rows = max(1, len(self.visible) // 4)  # the indexer learns from this many rows
        self.selected = self.visible

    def rotate(self, x: Tensor) -> Tensor:
        """Interleaved RoPE on [batch, time, heads, rope]."""
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.cat([even * self.cos - odd * self.sin, odd * self.cos + even * self.sin], -1).to(x.dtype)

    def index(self, p: str, x: Tensor, q_latent: Tensor) -> Tensor:
        """Returns the top-k mask, and keeps what the indexer's own loss needs."""
        g, w = self.g, self.w
        q = F.linear(q_latent, w[p + "wq_b.weight"]).unflatten(-1, (g.index_heads, g.index_dim))
        k = F.linear(x, w[p + "wk.weight"]).float()
        k = F.layer_norm(k, (g.index_dim,), w[p + "k_norm.weight"], w[p + "k_norm.bias"], 1e-6)[:, :, None]
        q, k = (torch.cat([self.rotate(t[..., : g.rope]), t[..., g.rope :]], -1) for t in (q, k))
        q, k = q * g.index_dim**-0.5, k[:, :, 0]
        mix = F.linear(x, w[p + "weights_proj.weight"])[..., None] * g.index_heads**-0.5

        def score(n: int) -> tuple[Tensor, Tensor]:
            dots = torch.einsum("bshd,btd->bsht", q[:n], k[:n])
            total = (dots.relu() * mix[:n]).sum(2, dtype=torch.float32)
            return total.masked_fill(~self.visible[:n], -1e9), dots

        scores, dots = score(self.rows)
        seen = self.visible[: self.rows]
        self.index_scores.append(scores)
        self.index_targets.append([])
        # A key that no head fires on scores exactly 0, and such ties make top-k implementation-defined.
        self.idle_penalties.append(((0.5 - dots.max(2).values.float()).relu() * seen).sum() / seen.sum())
        with torch.no_grad():
            top = score(len(x))[0].topk(g.index_topk, sorted=False).indices
            return torch.zeros_like(self.visible).scatter_(2, top, True) & self.visible

    def attention(self, i: int, x: Tensor, fit_indexer: bool) -> Tensor:
        g, w, p = self.g, self.w, f"model.layers.{i}.self_attn."
        q_latent = rms_norm(F.linear(x, w[p + "q_a_proj.weight"]), w[p + "q_a_layernorm.weight"], 1e-6)
        q = F.linear(q_latent, w[p + "q_b_proj.weight"]).unflatten(-1, (g.heads, -1))
        latent, k_rope = F.linear(x, w[p + "kv_a_proj_with_mqa.weight"]).split([g.kv_rank, g.rope], -1)
        kv = F.linear(rms_norm(latent, w[p + "kv_a_layernorm.weight"], 1e-6), w[p + "kv_b_proj.weight"])
        k_nope, v = kv.unflatten(-1, (g.heads, -1)).split([g.nope, g.value], -1)
        q = torch.cat([q[..., : g.nope], self.rotate(q[..., g.nope :])], -1).transpose(1, 2)
        k = torch.cat([k_nope, self.rotate(k_rope[:, :, None]).expand(-1, -1, g.heads, -1)], -1).transpose(1, 2)

        if fit_indexer and p + "indexer.wk.weight" in w:
            self.selected = self.index(p + "indexer.", x.detach(), q_latent.detach())
        # The container drops the MTP layer's indexer, so that layer attends densely.
        mask = self.visible if i == g.layers else torch.where(self.sparse, self.selected, self.visible)
        if fit_indexer:
            with torch.no_grad():
                n = self.rows
                logits = (q[:n] @ k[:n].transpose(2, 3)).float() * (g.nope + g.rope) ** -0.5
                within = torch.where(self.sparse_target, mask[:n], self.visible[:n])
                self.index_targets[-1].append(logits.masked_fill(~within[:, None], -1e9).softmax(-1).mean(1))
        out = F.scaled_dot_product_attention(q, k, v.transpose(1, 2).contiguous(), mask[:, None])
        return F.linear(out.transpose(1, 2).flatten(2), w[p + "o_proj.weight"])

    def mlp(self, p: str, x: Tensor) -> Tensor:
        inner = F.silu(F.linear(x, self.w[p + "gate_proj.weight"])) * F.linear(x, self.w[p + "up_proj.weight"])
        return F.linear(inner, self.w[p + "down_proj.weight"])

    def moe(self, i: int, x: Tensor) -> Tensor:
        """Runs every expert and zeroes the unchosen ones, which at this size beats gathering."""
        g, w, p = self.g, self.w, f"model.layers.{i}.mlp."
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x, w[p + "gate.weight"]).sigmoid()
        top = (scores + w[p + "gate.e_score_correction_bias"]).topk(g.experts_per_token, sorted=False).indices
        chosen = torch.zeros_like(scores).scatter_(2, top, 1.0)
        self.loads.setdefault(i, chosen.mean((0, 1)))
        mix = scores * chosen
        mix = g.routed_scale * mix / (mix.sum(-1, keepdim=True) + 1e-20)
        gate, up = (F.linear(x, w[f"{p}experts.{name}_proj.weight"].flatten(0, 1)) for name in ("gate", "up"))
        inner = (F.silu(gate) * up).unflatten(-1, (g.experts, -1)) * mix[..., None].to(up.dtype)
        routed = F.linear(inner.flatten(2), w[p + "experts.down_proj.weight"].transpose(0, 1).flatten(1))
        return routed + self.mlp(p + "shared_experts.", x)

    def layer(self, i: int, x: Tensor, fit_indexer: bool = True) -> Tensor:
        p = f"model.layers.{i}."
        x = x + self.attention(i, rms_norm(x, self.w[p + "input_layernorm.weight"], self.g.eps), fit_indexer)
        normed = rms_norm(x, self.w[p + "post_attention_layernorm.weight"], self.g.eps)
        return x + (self.mlp(p + "mlp.", normed) if i < self.g.dense_layers else self.moe(i, normed))

    def trunk(self, ids: Tensor) -> Tensor:
        """Hidden states after model.norm."""
        x = F.embedding(ids, self.w["model.embed_tokens.weight"])
        for i in range(self.g.layers):
            x = self.layer(i, x)
        return rms_norm(x, self.w["model.norm.weight"], self.g.eps)

    def mtp(self, hidden: Tensor, next_ids: Tensor, fit_indexer: bool) -> Tensor:
        """eh_proj([enorm(embedding of token t+1), hnorm(hidden t)]), one layer, shared_head.norm."""
        g, w, p = self.g, self.w, f"model.layers.{self.g.layers}."
        embedded = rms_norm(F.embedding(next_ids, w["model.embed_tokens.weight"]), w[p + "enorm.weight"], g.eps)
        x = F.linear(torch.cat([embedded, rms_norm(hidden, w[p + "hnorm.weight"], g.eps)], -1), w[p + "eh_proj.weight"])
        return rms_norm(self.layer(g.layers, x.float(), fit_indexer), w[p + "shared_head.norm.weight"], g.eps)

    def indexer_loss(self) -> Tensor:
        """KL from the mean attention of the layers that use a selection to the scores that made it."""
        losses = []
        for scores, targets, idle in zip(self.index_scores, self.index_targets, self.idle_penalties, strict=True):
            target = torch.stack(targets).mean(0)
            losses.append((torch.xlogy(target, target) - target * scores.log_softmax(-1)).sum(-1).mean() + 3 * idle)
        return torch.stack(losses).mean()
