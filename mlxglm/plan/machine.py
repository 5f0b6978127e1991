"""How much memory a machine has, and how much of it is safe to take."""

import sys
from dataclasses import dataclass

import psutil

from mlxglm.sizes import GIB


@dataclass(frozen=True)
class Machine:
    ram_bytes: int
    free_bytes: int | None = None  # now; None for a machine that is only planned for
    working_set_bytes: int | None = None  # the most that the GPU may keep wired; None without Metal

    @property
    def default_budget(self) -> int:
        """The most memory that is safe to take. Past it macOS swaps the experts, and a hit costs more than a miss."""
        limits = [self.ram_bytes - min(4 * GIB, self.ram_bytes // 4)]
        if self.free_bytes is not None:
            limits.append(self.free_bytes - min(GIB, self.free_bytes // 4))
        if self.working_set_bytes is not None:
            limits.append(self.working_set_bytes)
        return min(limits)


def this_machine() -> Machine:
    memory, working_set = psutil.virtual_memory(), None
    if sys.platform == "darwin":
        import mlx.core as mx

        if mx.metal.is_available():
            working_set = int(mx.device_info(mx.Device(mx.gpu))["max_recommended_working_set_size"])
    return Machine(memory.total, memory.available, working_set)


def mac_with(ram_bytes: int) -> Machine:
    """An idle Mac. Its working set is an estimate: two thirds of the memory up to 32 GB, three quarters above."""
    return Machine(ram_bytes, None, ram_bytes * 2 // 3 if ram_bytes <= 32 * GIB else ram_bytes * 3 // 4)
