"""Runs a dequantized int4 container through transformers' GlmMoeDsaForCausalLM in fp32 on the CPU."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from network import Weights
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as modeling

NO_CUT = 4096  # an index_topk above every sequence length used here, which makes attention dense


def dequantize(tensors: Weights, name: str, shape: torch.Size) -> Tensor:
    """One matrix or vector in fp32. The byte count tells int8 from int4, the scale count gives the group size."""
    data = tensors.pop(name)
    if data.dtype != torch.uint8:
        return data.reshape(shape)
    if data.numel() == shape.numel():
        values = data.view(torch.int8).float()
    else:
        values = torch.stack([data & 15, data >> 4], -1).float() - 8
    scales = tensors.pop(name + ".qs")
    return (values.reshape(scales.numel(), -1) * scales[:, None]).reshape(shape)


def fill(module: nn.Module, tensors: Weights, prefix: str = "", skip: str | None = None) -> None:
    """Moves every tensor that `module` needs out of `tensors`, fusing the experts as transformers wants them."""
    for key, target in module.state_dict().items():
        name = prefix + key
        if skip and skip in key:
            continue
        if ".experts." not in name:
            target.copy_(dequantize(tensors, name, target.shape))
            continue
        stem, leaf = name.rsplit(".", 1)
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for e, matrix in enumerate(target):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                rows.copy_(dequantize(tensors, f"{stem}.{e}.{part}.weight", rows.shape))


@dataclass
class Trace:
    """One teacher-forced pass. Gaps are the score of the last one chosen minus that of the first one left out."""

    logits: Tensor = field(init=False)
    hidden: Tensor = field(init=False)  # after model.norm
    layer_outputs: list[Tensor] = field(default_factory=list)
    experts: list[Tensor] = field(default_factory=list)
    expert_weights: list[Tensor] = field(default_factory=list)
    router_gaps: list[Tensor] = field(default_factory=list)
    selections: list[Tensor] = field(default_factory=list)
    index_gaps: list[Tensor] = field(default_factory=list)


class Reference:
    def __init__(self, folder: Path) -> None:
        self.raw = json.loads((folder / "config.json").read_text())
        generation = json.loads((folder / "generation_config.json").read_text())
        self.stop_ids = sorted({*self.raw["eos_token_id"], *generation["eos_token_id"]})
        tensors: Weights = {}
        for file in sorted(folder.glob("*.safetensors")):
            tensors |= load_file(file)
        self.model = self.build()
        fill(self.model, tensors)
        self.load_mtp(tensors)
        assert not tensors, f"unused tensors: {sorted(tensors)[:5]}"

    def build(self, **changes: Any) -> Any:
        settings = {key: value for key, value in self.raw.items() if key != "quantization_config"}
        settings.update(changes, dtype="float32")
        config = GlmMoeDsaConfig(**settings)
        config._attn_implementation = config._experts_implementation = "eager"
        return GlmMoeDsaForCausalLM(config).float().eval().requires_grad_(False)

    def load_mtp(self, tensors: Weights) -> None:
        """transformers has no MTP module, so a one-layer model stands in, with shared_head.norm as its final norm.

        The container holds no indexer for this layer. It attends densely, and the stand-in's indexer has no effect.
        """
        prefix, size = f"model.layers.{self.raw['num_hidden_layers']}.", self.raw["hidden_size"]
        one_layer = {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
        self.mtp_body = self.build(**one_layer, index_topk=NO_CUT).model
        fill(self.mtp_body.layers[0], tensors, prefix, skip="indexer")
        fill(self.mtp_body.norm, tensors, prefix + "shared_head.norm.")
        self.enorm, self.hnorm = (modeling.GlmMoeDsaRMSNorm(size, self.raw["rms_norm_eps"]) for _ in range(2))
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        for name in ("enorm", "hnorm", "eh_proj"):
            fill(getattr(self, name).requires_grad_(False), tensors, f"{prefix}{name}.")

    @contextmanager
    def dense(self) -> Iterator[None]:
        """Switches the indexer's cut off."""
        indexers = [m for m in self.model.modules() if isinstance(m, modeling.GlmMoeDsaIndexer)]
        for indexer in indexers:
            indexer.index_topk = NO_CUT
        try:
            yield
        finally:
            for indexer in indexers:
                indexer.index_topk = self.raw["index_topk"]

    def greedy(self, ids: list[int], limit: int, stop: bool = True) -> tuple[list[int], Tensor]:
        """The new tokens, stop token included, and the logits that chose them, from `generate` with its cache."""
        prompt = torch.tensor([ids])
        result = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=limit,
            eos_token_id=self.stop_ids if stop else [self.raw["vocab_size"]],
            return_dict_in_generate=True,
            output_logits=True,
        )
        return result.sequences[0, len(ids) :].tolist(), torch.cat(result.logits)

    def trace(self, ids: list[int]) -> Trace:
        trace, select = Trace(), modeling.select_topk_indices

        def gap(scores: Tensor, k: int) -> Tensor:
            if scores.shape[-1] <= k:
                return torch.full(scores.shape[:-1], torch.inf)
            best = scores.topk(k + 1).values
            return torch.where(best[:, k].isfinite(), best[:, k - 1] - best[:, k], torch.inf)

        def on_select(scores: Tensor, budget: int) -> Tensor:
            trace.index_gaps.append(gap(scores[0], budget))
            return select(scores, budget)

        def on_output(module: Any, _: Any, output: Any) -> None:
            if isinstance(module, modeling.GlmMoeDsaTopkRouter):
                logits, weights, experts = output
                experts, order = experts.sort()
                trace.experts.append(experts)
                trace.expert_weights.append(weights.gather(1, order))
                trace.router_gaps.append(gap(logits.sigmoid() + module.e_score_correction_bias, module.top_k))
            elif isinstance(module, modeling.GlmMoeDsaIndexer):
                trace.selections.append(output[0].sort().values)
            elif isinstance(module, modeling.GlmMoeDsaDecoderLayer):
                trace.layer_outputs.append(output[0][0])

        with (
            nn.modules.module.register_module_forward_hook(on_output),
            mock.patch.object(modeling, "select_topk_indices", on_select),
        ):
            trace.hidden = self.model.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
        trace.logits = self.model.lm_head(trace.hidden)
        return trace

    def draft_logits(self, ids: list[int], hidden: Tensor) -> Tensor:
        """Row t drafts token t+2 from hidden state t and token t+1, attending to the rows up to t."""
        embedded = self.model.model.embed_tokens(torch.tensor(ids[1:]))
        joined = torch.cat([self.enorm(embedded), self.hnorm(hidden[: len(embedded)])], -1)
        output = self.mtp_body(inputs_embeds=self.eh_proj(joined)[None], use_cache=False).last_hidden_state[0]
        return self.model.lm_head(output)
