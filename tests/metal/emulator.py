"""Stands in for Metal: each launch that the product makes is captured, type-checked and executed on the CPU."""

import os
import re
import subprocess
from pathlib import Path

import mlx.core as mx
import numpy as np

from scripts.gpu.capture import trace
from scripts.gpu.launch import Launch, Value, translate

HERE = Path(__file__).parent
CLANG = ["clang++", "-std=c++17", f"-I{HERE}"]
SANITIZERS = ["-fsanitize=address,alignment,array-bounds,shift,signed-integer-overflow", "-fno-sanitize-recover=all"]
ASAN_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0:quarantine_size_mb=1"
STRICT = ["-Wall", "-Wshadow", "-Wdouble-promotion", "-Wno-unused-function", "-Werror"]
THREADGROUP_ARRAY = re.compile(r"^threadgroup (\w+) (\w+)(\[.+?\]);", re.MULTILINE)


class Emulator:
    """Its failures are RuntimeErrors, as Metal's are."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._libraries = {}
        self._runner = None
        self._clang("-O2", "-c", HERE / "runner.cpp")
        self._clang(*SANITIZERS, "-rdynamic", "runner.o", "-o", "runner", "-ldl")

    def close(self):
        if self._runner:
            self._runner.communicate()
            self._runner = None

    def launch(self, kernel, inputs, **arguments) -> list[mx.array]:
        mx.eval(inputs)
        (launch,) = trace(lambda *traced: kernel(inputs=list(traced), **arguments), *inputs)["launches"]
        arrays = {value.name: np.asarray(array) for value, array in zip(launch.inputs, inputs, strict=True)}
        _, shape, dtype = launch.output
        arrays[launch.output.name] = output = np.full(shape, -1, np.int32).view(dtype)  # NaN, if they are floats
        buffers = [arrays[b.name] if isinstance(b, Value) else np.array(b, np.int32) for b in launch.bindings()]
        return [mx.array(np.frombuffer(self._execute(launch, buffers), dtype).reshape(output.shape))]

    def _execute(self, launch: Launch, buffers) -> bytes:
        threads, *others = launch.threadgroup
        assert others == [1, 1]
        fields = [self._library(launch.source), *launch.threadgroups, threads, len(buffers)]
        request = [" ".join(map(str, fields)).encode(), *(b"\n%d\n%s" % (b.nbytes, b.tobytes()) for b in buffers)]
        self._runner = self._runner or subprocess.Popen(
            [self._folder / "runner"],
            cwd=self._folder,
            env=os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        try:
            self._runner.stdin.write(b"".join(request))
            self._runner.stdin.flush()
            answer = self._runner.stdout.read(buffers[-1].nbytes)
        except BrokenPipeError:
            answer = b""
        if len(answer) < buffers[-1].nbytes:
            runner, self._runner = self._runner, None
            raise RuntimeError(runner.communicate()[1].decode())
        return answer

    def _library(self, source: str) -> str:
        if source not in self._libraries:
            code, function, buffers, attributes = translate(source)
            # Each threadgroup gets new memory for its arrays, full of NaN and with redzones.
            code = THREADGROUP_ARRAY.sub(
                r"auto& \2 = *(\1 threadgroup (*)\3)threadgroup_memory(sizeof(\1\3), __LINE__);", code
            )
            arguments = [f"({kind})buffers[{i}]" for i, kind in enumerate(buffers)] + [f"a.{a}" for a in attributes]
            entry = (
                f'extern "C" void entry(char** buffers, const Attributes& a) {{ {function}({", ".join(arguments)}); }}'
            )
            name = f"kernel{len(self._libraries)}"
            (self._folder / f"{name}.cpp").write_text(f'#include "metal_on_cpu.h"\n{code}\n{entry}\n')
            self._clang(*STRICT, "-DADDRESS_SPACES", "-fsyntax-only", f"{name}.cpp")
            self._clang(*SANITIZERS, "-shared", "-fPIC", "-nostdlib", f"{name}.cpp", "-o", f"{name}.so")
            self._libraries[source] = f"./{name}.so"
        return self._libraries[source]

    def _clang(self, *arguments):
        result = subprocess.run([*CLANG, *arguments], cwd=self._folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr)
