"""Runs captured Metal launches on an NVIDIA GPU: CuPy compiles them, and PyTorch owns the memory and the stream."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

from scripts.gpu.launch import Launch, Value, translate

ATTRIBUTES = {
    "thread_index_in_threadgroup": "threadIdx.x",
    "thread_position_in_grid": "make_uint3(blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y, blockIdx.z)",
    "threadgroup_position_in_grid": "blockIdx",
    "threadgroups_per_grid": "make_uint3(gridDim.x, gridDim.y, gridDim.z)",
}


def as_cuda(source: str) -> str:
    # CUDA's pointers have no address spaces, and macros named after them would break its own headers.
    source = re.sub(r"\b(device|constant|thread|threadgroup) (?=\w+\*)", "", source)
    source = re.sub(r"^threadgroup ", "__shared__ ", source, flags=re.MULTILINE)
    code, function, buffers, attributes = translate(source.replace("clang loop unroll(full)", "unroll"))
    parameters = ", ".join(f"{kind} b{i}" for i, kind in enumerate(buffers))
    arguments = ", ".join([*(f"b{i}" for i in range(len(buffers))), *map(ATTRIBUTES.__getitem__, attributes)])
    prelude = Path(__file__).with_name("metal_on_cuda.h").read_text()
    return f'{prelude}{code}\nextern "C" __global__ void entry({parameters}) {{ {function}({arguments}); }}\n'


@cache
def _compile(source: str) -> cupy.RawKernel:
    return cupy.RawKernel(as_cuda(source), "entry", options=("--std=c++17",))


class Program:
    """One case's launches, bound to its inputs. `outputs` has each launch's result, poisoned until it has run."""

    def __init__(self, graph: dict[str, Any], inputs: Sequence[torch.Tensor]) -> None:
        arrays = dict(zip(graph["inputs"], inputs, strict=True))
        arrays |= {name: _integers(table) for name, table in graph["tables"].items()}
        self.outputs: list[torch.Tensor] = []
        self._steps = []
        for launch in map(Launch.from_json, graph["launches"]):
            name, shape, dtype = launch.output
            arrays[name] = torch.full(shape, -1, dtype=torch.int32, device="cuda").view(getattr(torch, dtype))
            self.outputs.append(arrays[name])
            buffers = [arrays[b.name] if isinstance(b, Value) else _integers(b) for b in launch.bindings()]
            self._steps.append((_compile(launch.source), launch.threadgroups, launch.threadgroup, buffers))

    def __call__(self) -> None:
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            for kernel, blocks, threads, buffers in self._steps:
                kernel(blocks, threads, tuple(np.uint64(buffer.data_ptr()) for buffer in buffers))


def _integers(values: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.uint32).view(np.int32)).cuda()
