"""Runs every captured case on an NVIDIA GPU and compares it with float64. Needs CuPy and PyTorch, but no MLX.

python -m scripts.gpu.check build/launches.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from mlxglm.checkpoint.layout import Placement
from scripts.gpu import cases
from scripts.gpu.cuda import Program

TOLERANCE = 2e-6  # of the error's norm, relative to the result's
ROWS_AT_ONCE = 16384


def random_inputs(case: cases.Case) -> list[torch.Tensor]:
    match case:
        case cases.Mlps(tasks, tokens):
            return [_normal(tokens, cases.HIDDEN), *(_random_words(case.placements()) for _ in range(tasks))]
        case cases.Linear(tokens, _, _, cols):
            return [_normal(tokens, cols), _random_words(case.placements())]
        case cases.Select(tokens, positions, dtype):
            keys = _normal(positions, cases.INDEX_DIM).to(getattr(torch, dtype))
            return [_normal(tokens, cases.INDEX_HEADS, cases.INDEX_DIM), _normal(tokens, cases.INDEX_HEADS), keys]
        case cases.TopK(tokens, positions):
            return [(_normal(tokens, positions) * 4).round()]


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


def _random_words(placements: list[Placement]) -> torch.Tensor:
    words = torch.randint(-(2**31), 2**31, (cases.word_count(placements),), dtype=torch.int32, device="cuda")
    for placement in placements:
        typical = 2.0 ** (2 - placement.encoding.bits) / placement.cols**0.5
        _scales(words, placement).uniform_(typical, 2 * typical)
    return words


def _scales(words: torch.Tensor, placement: Placement) -> torch.Tensor:
    rows, cols, encoding, (_, offset) = placement
    return words[offset // 4 :][: rows * cols // encoding.group].view(torch.float32).view(rows, -1, 1)


def _product(x: torch.Tensor, words: torch.Tensor, placement: Placement) -> torch.Tensor:
    rows, cols, (_, bits, group, _, signed), (offset, _) = placement
    packed = words.view(torch.uint8)[offset:][: rows * cols * bits // 8].view(rows, -1)
    parts = []
    for codes, scales in zip(packed.split(ROWS_AT_ONCE), _scales(words, placement).split(ROWS_AT_ONCE), strict=True):
        if bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1)
        values = codes.view(torch.int8).double() if signed else codes.double() - 2 ** (bits - 1)
        parts.append(x.double() @ (values.view(len(scales), -1, group) * scales).flatten(1).T)
    return torch.cat(parts, dim=1)


def _relative_error(result: torch.Tensor, truth: torch.Tensor) -> float:
    return float((result - truth).norm() / truth.norm())


def _visible(scores: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(scores, dtype=torch.bool).tril(scores.shape[1] - scores.shape[0])


def _wrong_positions(scores: torch.Tensor, chosen: torch.Tensor) -> int:
    costs = (0.0 - scores.double()).where(_visible(scores), torch.inf)  # the subtraction leaves no -0.0
    return int((costs.argsort(stable=True)[:, : cases.INDEX_COUNT].sort().values != chosen).sum())


def error_of(case: cases.Case, graph: dict[str, Any]) -> float:
    """Relative to float64. Each wrong position of a top-k adds 1."""
    inputs = random_inputs(case)
    program = Program(graph, inputs)
    program()
    result = program.outputs[-1]
    match case:
        case cases.Mlps():
            (x, *slots), (gate, up, down) = inputs, case.placements()
            hidden = [torch.nn.functional.silu(_product(x, words, gate)) * _product(x, words, up) for words in slots]
            truth = [_product(h, words, down) for h, words in zip(hidden, slots, strict=True)]
            return _relative_error(result, torch.cat(truth))
        case cases.Linear():
            return _relative_error(result, _product(*inputs, *case.placements()))
        case cases.Select():
            (q, weights, keys), scores = (values.double() for values in inputs), program.outputs[0]
            truth, seen = (weights[:, None] @ (q @ keys.T).relu()).squeeze(1), _visible(scores)
            return _relative_error(scores[seen], truth[seen]) + _wrong_positions(scores, result)
        case cases.TopK():
            return _wrong_positions(inputs[0], result)


def main() -> int:
    graphs = json.loads(Path(sys.argv[1]).read_text())
    print(torch.cuda.get_device_name())
    failures = 0
    for case in cases.CASES:
        error = error_of(case, graphs[str(case)])
        passed = error < TOLERANCE  # which NaN is not
        failures += not passed
        print(f"{'ok' if passed else 'WRONG':6}{error:8.1e}  {case}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
