"""A captured launch of a Metal kernel, and its source as C++. Needs no MLX, which a CUDA machine may lack."""

import re
from typing import Any, NamedTuple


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
        for value, name in zip(self.inputs, re.findall(r"(\w+)(?<!_shape) \[\[buffer", self.source), strict=False):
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
