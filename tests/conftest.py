import gc
import logging
import os

import pytest
from hypothesis import settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and the tests run side by side.
if hasattr(os, "SCHED_BATCH"):  # Linux would otherwise switch threads at each of the tiny model's millions of wake-ups.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

pytest_plugins = ["tests.left_out", "tests.metal.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # No later collection walks all that the tests have imported.


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test, nor any process that it starts, touches the user's own caches."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("XDG_DATA_HOME", str(home / "data"))
        patch.setenv("HF_HOME", str(home / "hub"))
        patch.delenv("MLXGLM_MODEL", raising=False)
        patch.delenv("MLXGLM_DATA_DIR", raising=False)
        patch.setenv("MLX_ENABLE_TF32", "0")  # The fixtures' tolerances are for float32, also on an M5.
        yield home


@pytest.fixture(autouse=True)
def log_levels():
    """Commands that run in this process quieten the prompt cache's log, which later tests read."""
    yield
    for name in ("mlxglm.prompt_cache", "mlxglm.prompt_cache.cache"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def set_tf32():
    """MLX reads its variable only once in a process."""
    import mlx.core as mx

    yield lambda setting: mx.config.update("MLX_ENABLE_TF32", setting)
    mx.config.update("MLX_ENABLE_TF32", 0)
