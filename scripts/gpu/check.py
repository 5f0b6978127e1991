"""Runs every captured case on an NVIDIA GPU and compares it with float64. Needs CuPy, PyTorch and gguf, but no MLX.

python -m scripts.gpu.check build/launches.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from scripts.gpu import cases
from scripts.gpu.cuda import Program
from scripts.gpu.weights import Weights

TOLERANCE = 2e-6  # of the error's norm, relative to the result's


def random_inputs(case: cases.Case, weights: list[Weights] | None = None) -> list[torch.Tensor]:
    words = [each.words for each in weights or _random_weights(case)]
    match case:
        case cases.Mlps(_, tokens):
            return [_normal(tokens, cases.HIDDEN), *words]
        case cases.Linear(tokens, _, _, cols, heads):
            return [_normal(heads * tokens, cols), *words]
        case cases.Decode():
            return words
        case cases.Select(tokens, positions, dtype):
            keys = _normal(positions, cases.INDEX_DIM).to(getattr(torch, dtype))
            return [_normal(tokens, cases.INDEX_HEADS, cases.INDEX_DIM), _normal(tokens, cases.INDEX_HEADS), keys]
        case cases.TopK(tokens, positions):
            return [(_normal(tokens, positions) * 4).round()]


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


def _random_weights(case: cases.Case) -> list[Weights]:
    if isinstance(case, cases.Select | cases.TopK):
        return []
    return [Weights(case.placements()) for _ in range(case.tasks if isinstance(case, cases.Mlps) else 1)]


def _relative_error(result: torch.Tensor, truth: torch.Tensor) -> float:
    return float((result - truth).norm() / truth.norm())


def _visible(scores: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(scores, dtype=torch.bool).tril(scores.shape[1] - scores.shape[0])


def _wrong_positions(scores: torch.Tensor, chosen: torch.Tensor) -> int:
    costs = (0.0 - scores.double()).where(_visible(scores), torch.inf)  # the subtraction leaves no -0.0
    return int((costs.argsort(stable=True)[:, : cases.INDEX_COUNT].sort().values != chosen).sum())


def error_of(case: cases.Case, graph: dict[str, Any]) -> float:
    """Relative to float64. Each wrong position of a top-k adds 1."""
    slots = _random_weights(case)
    inputs = random_inputs(case, slots)
    program = Program(graph, inputs)
    program()
    result = program.outputs[-1]
    match case:
        case cases.Mlps():
            x, (gate, up, down) = inputs[0], case.placements()
            truths = [w.product(torch.nn.functional.silu(w.product(x, gate)) * w.product(x, up), down) for w in slots]
            return _relative_error(result, torch.cat(truths))
        case cases.Linear(heads=1):
            return _relative_error(result, slots[0].product(inputs[0], *case.placements()))
        case cases.Linear(tokens, _, _, cols, heads):
            blocks = slots[0].values(*case.placements()).view(heads, -1, cols)
            return _relative_error(result, (inputs[0].double().view(heads, tokens, cols) @ blocks.mT).flatten(0, 1))
        case cases.Decode():
            return _relative_error(result, slots[0].values(*case.placements()))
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
