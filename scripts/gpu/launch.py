"""A captured launch of a Metal kernel, and its source as C++ and as CUDA. Needs no MLX."""

import re
from pathlib import Path
from typing import Any, NamedTuple

CUDA_PRELUDE = Path(__file__).with_name("metal_on_cuda.h").read_text()
CUDA_ATTRIBUTES = {
    "thread_index_in_threadgroup": "INDEX",
    "thread_position_in_grid": "make_uint3(blockIdx.x * blockDim.x + INDEX, blockIdx.y, blockIdx.z)",
    "threadgroup_position_in_grid": "blockIdx",
    "threadgroups_per_grid": "make_uint3(gridDim.x, gridDim.y, gridDim.z)",
}


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str


class Launch(NamedTuple):
    source: str  # as MLX hands it to Metal
    grid: tuple[int, ...]  # in threads
    threadgroup: tuple[int, ...]
    inputs: list[Value]
    output: Value

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Launch":
        source, grid, threadgroup, inputs, output = fields
        return cls(source, tuple(grid), tuple(threadgroup), [Value(*value) for value in inputs], Value(*output))

    @property
    def threadgroups(self) -> tuple[int, ...]:
        if any(total % size for total, size in zip(self.grid, self.threadgroup, strict=True)):
            raise ValueError(f"A grid of {self.grid} threads would end in part of a threadgroup of {self.threadgroup}.")
        return tuple(total // size for total, size in zip(self.grid, self.threadgroup, strict=True))

    def bindings(self) -> list[Value | tuple[int, ...]]:
        """What each buffer holds: an array, or the shape of the one before it."""
        bound: list[Value | tuple[int, ...]] = []
        for value, name in zip(self.inputs, re.findall(r" (\w+)(?<!_shape) \[\[buffer", self.source), strict=False):
            bound.append(value)
            if f" {name}_shape [[buffer" in self.source:
                bound.append(tuple(value.shape))
        return [*bound, self.output]


class Translation(NamedTuple):
    code: str  # the source less Metal's attributes, its kernel now a METAL_FUNC template
    function: str  # that template's instance
    buffers: list[str]  # the types of its first parameters
    attributes: list[str]  # the names of the others, such as thread_position_in_grid


def translate(source: str) -> Translation:
    code, instantiation = source.split("\ntemplate [[host_name(")
    parameters = re.findall(r"^  (.+) (\w+) \[\[(buffer\(\d+\)|\w+)\]\]", code, re.MULTILINE)
    return Translation(
        re.sub(r" \[\[[^\]]+\]\]", "", code.replace("[[kernel]]", "METAL_FUNC")),
        instantiation.partition("decltype(")[2].partition(")")[0],
        [kind for kind, _, attribute in parameters if attribute.startswith("buffer")],
        [name for _, name, attribute in parameters if attribute == name],
    )


def as_cuda(source: str, prelude: str = CUDA_PRELUDE) -> str:
    # CUDA's pointers have no address spaces, and macros named after them would break its own headers.
    source = re.sub(r"\b(device|constant|thread|threadgroup) (?=\w+\*)", "", source)
    source = re.sub(r"^threadgroup ", "__shared__ __align__(16) ", source, flags=re.MULTILINE)
    source = source.replace("clang loop unroll(full)", "unroll").replace("clang loop unroll(disable)", "unroll 1")
    code, function, buffers, attributes = translate(source)
    parameters = ", ".join(f"{kind} b{i}" for i, kind in enumerate(buffers))
    arguments = ", ".join([*(f"b{i}" for i in range(len(buffers))), *map(CUDA_ATTRIBUTES.__getitem__, attributes)])
    has_matrices = "simdgroup_multiply" in source
    index = "metal_lane(threadIdx.x)" if has_matrices else "threadIdx.x"
    prelude = f"#define HAS_MATRICES {int(has_matrices)}\n#define INDEX {index}\n{prelude}"
    return f'{prelude}{code}\nextern "C" __global__ void entry({parameters}) {{ {function}({arguments}); }}\n'
