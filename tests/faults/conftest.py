import pytest

from tests.checkpoint.conftest import hub, offline_with_empty_caches
from tests.faults.damage import copy_model

__all__ = ["hub", "offline_with_empty_caches"]


@pytest.fixture
def model(tmp_path):
    return copy_model(tmp_path / "model")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
