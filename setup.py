"""What pyproject.toml cannot say: `kernels/` ships inside the package, and only Linux compiles the C kernels."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

cpu_kernels = Extension(
    "mlxglm.ops._cpu_kernels",
    sources=sorted(map(str, Path("kernels/cpu").glob("*.c"))),
    depends=sorted(map(str, Path("kernels/cpu").glob("*.h"))),
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=fast", "-pthread"],
    libraries=["m", "pthread"],
    optional=True,  # Without a compiler the install still works, on the reference back end.
)

setup(
    packages=[*find_packages(include=["mlxglm*"]), "mlxglm.demo", "mlxglm.kernels.metal", "mlxglm.kernels.cpu"],
    package_dir={"mlxglm.kernels.metal": "kernels/metal", "mlxglm.kernels.cpu": "kernels/cpu"},
    package_data={
        "mlxglm": ["py.typed"],
        "mlxglm.demo": ["*"],
        "mlxglm.kernels.metal": ["*"],
        "mlxglm.kernels.cpu": ["*"],
        "mlxglm.server": ["page/*"],
    },
    include_package_data=False,
    ext_modules=[cpu_kernels] if sys.platform == "linux" else [],
)
