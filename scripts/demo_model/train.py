"""Trains the tiny test model for a fixed time and saves it in bf16. Needs a GPU; a CPU run is only a smoke test."""

import argparse
import multiprocessing
import os
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from corpus import Writer
from network import Geometry, Pass, Weights, initial_weights
from numpy.typing import NDArray
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

SHORT, LONG = 512, 1536  # row lengths; every fourth step is a long one
ADAM_NAMES = ("embed_tokens", "lm_head", "mlp.gate.weight", "weights_proj")
INT8_NAMES = (*ADAM_NAMES, "indexer")  # stored in at least 8 bits, like the MTP layer


def make_rows(job: tuple[str, int, int, int]) -> NDArray[np.int16]:
    """Packs documents into [rows, 3, length]: token ids, document numbers and loss weights in tenths."""
    tokenizer_path, seed, rows, length = job
    tokenizer, writer = Tokenizer.from_file(tokenizer_path), Writer(seed)
    assistant, user, observation, think, end_think, end = (
        tokenizer.token_to_id(token)
        for token in ("<|assistant|>", "<|user|>", "<|observation|>", "<think>", "</think>", "<|endoftext|>")
    )
    out = np.zeros((rows, 3, length), np.int16)
    for row in out:
        filled = number = 0
        while filled < length:
            ids = tokenizer.encode(writer.document(long=length == LONG)).ids
            weights, speaking = [0], ids[-1] == end
            for previous, token in pairwise(ids):
                speaking = previous == assistant or (speaking and previous not in (user, observation))
                # An empty think block comes from the prompt; the model must not learn to write one.
                weights.append(0 if (previous, token) == (think, end_think) else 10 if speaking else 1)
            size = min(len(ids), length - filled)
            row[:, filled : filled + size] = ids[:size], [number] * size, weights[:size]
            filled, number = filled + size, number + 1
    return out


def orthogonalize(x: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration on a stack of matrices."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


class Trainer:
    """Muon for the matrices, Adam for the rest, and DeepSeek-V3's bias update to balance the experts."""

    def __init__(self, g: Geometry, weights: Weights, device: torch.device) -> None:
        self.g, self.device = g, device
        self.w = {name: value.to(device, torch.float32) for name, value in weights.items()}
        self.trained = {name: value.requires_grad_() for name, value in self.w.items() if "e_score" not in name}
        self.mean = {name: torch.zeros_like(value) for name, value in self.trained.items()}
        self.square: Weights = {}
        self.by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, value in self.trained.items():
            if value.ndim == 1 or any(part in name for part in ADAM_NAMES):
                self.square[name] = torch.zeros_like(value)
            else:
                self.by_shape[value.shape].append(name)
        self.rate, self.noise = torch.zeros((), device=device), torch.zeros((), device=device)
        self.sparse = torch.zeros((), dtype=torch.bool, device=device)
        self.sparse_target = self.sparse.clone()

    def noisy_weights(self) -> Weights:
        """Adds noise the size of per-row int4 rounding, so that the quantized model keeps its skills."""
        out = dict(self.w)
        for name, value in self.w.items():
            if value.ndim > 1 and not any(part in name for part in (*INT8_NAMES, f"layers.{self.g.layers}.")):
                step = value.detach().abs().amax(-1, keepdim=True) * (self.noise / 7)
                out[name] = value + (torch.rand_like(value) - 0.5) * step
        return out

    def step(self, batch: Tensor) -> Tensor:
        """Returns the main, first-draft, second-draft and indexer losses and the peak expert load."""
        ids, document, tenths = batch.long().unbind(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        run = Pass(self.g, self.noisy_weights(), visible, self.sparse, self.sparse_target)

        def loss(hidden: Tensor, ahead: int) -> Tensor:
            weight = (tenths.roll(-ahead, 1) * (document.roll(-ahead, 1) == document)).float()
            weight[:, -ahead:] = 0
            logits = F.linear(hidden, self.w["lm_head.weight"]).flatten(0, 1)
            errors = F.cross_entropy(logits, ids.roll(-ahead, 1).flatten(), reduction="none")
            return (errors * weight.flatten()).sum() / weight.sum()

        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=batch.is_cuda, cache_enabled=False),
            sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
        ):
            hidden = run.trunk(ids)
            first = run.mtp(hidden, ids.roll(-1, 1), fit_indexer=True)
            second = run.mtp(first, ids.roll(-2, 1), fit_indexer=False)
            losses = [loss(hidden, 1), loss(first, 2), loss(second, 3), run.indexer_loss()]
        total = losses[0] + 0.2 * losses[1] + 0.05 * losses[2] + losses[3]
        grads = torch.autograd.grad(total, list(self.trained.values()))
        with torch.no_grad():
            self.update(dict(zip(self.trained, grads, strict=True)))
            for i, load in run.loads.items():
                bias = self.w[f"model.layers.{i}.mlp.gate.e_score_correction_bias"]
                bias += 1e-3 * (0.2 + self.rate) * (load.mean() - load).sign()
            peak = torch.stack([load.max() / load.mean() for load in run.loads.values()]).max()
            return torch.stack([*losses, peak])

    def update(self, grads: Weights) -> None:
        for name, square in self.square.items():
            mean = self.mean[name].lerp_(grads[name], 0.1)
            square.lerp_(grads[name].square(), 0.02)
            decay = 0.05 if mean.ndim > 1 else 0.0
            self.w[name].sub_(2e-3 * self.rate * (mean / (square.sqrt() + 1e-10) + decay * self.w[name]))
        for shape, names in self.by_shape.items():
            stack = torch.stack([grads[name].lerp(self.mean[name].lerp_(grads[name], 0.05), 0.95) for name in names])
            steps = orthogonalize(stack.flatten(0, -3)).reshape(stack.shape) * max(1, shape[-2] / shape[-1]) ** 0.5
            for name, step in zip(names, steps, strict=True):
                self.w[name].sub_(8e-3 * self.rate * step.add(self.w[name], alpha=0.1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--chunks", type=int, default=384, help="training data, in units of 196,608 tokens")
    parser.add_argument("--batch", type=int, default=24, help="rows per short step")
    args = parser.parse_args()

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    lengths = [LONG if i % 4 == 0 else SHORT for i in range(args.chunks)]
    jobs = [(str(args.tokenizer), 1 + i, 128 * LONG // n, n) for i, n in enumerate(lengths)]
    with multiprocessing.Pool() as pool:
        chunks = pool.map(make_rows, jobs, chunksize=1)

    torch.manual_seed(0)
    device, g = torch.device("cuda" if torch.cuda.is_available() else "cpu"), Geometry()
    trainer = Trainer(g, initial_weights(g), device)
    data = {
        n: torch.from_numpy(np.concatenate([c for c in chunks if c.shape[-1] == n])).to(device) for n in (SHORT, LONG)
    }

    start, step = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / args.seconds) < 1:
        trainer.rate.fill_(min((step + 1) / 150, 1, 0.01 + (1 - progress) / 0.6))
        trainer.noise.fill_(min(1.0, 2.5 * progress))
        trainer.sparse.fill_(progress > 0.3)
        trainer.sparse_target.fill_(progress > 0.7)
        length = LONG if step % 4 == 3 else SHORT
        rows = torch.randint(len(data[length]), (max(1, args.batch * SHORT // length),), device=device)
        report = trainer.step(data[length][rows]).tolist()
        if step % 500 in (2, 3):
            print(f"step {step} ({progress:.0%}) length {length}:", *(f"{x:.3f}" for x in report), flush=True)
        step += 1
    print(f"{step} steps")
    save_file(
        {n: v.detach().to("cpu", torch.float32 if "e_score" in n else torch.bfloat16) for n, v in trainer.w.items()},
        args.out,
    )


if __name__ == "__main__":
    main()
