import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Three frameworks are loaded by now. Without this, every search for cycles would go through all their objects."""
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """The folder of real scans, photos and format samples."""
    folder = os.environ.get("KERAS_BUCKETS_TEST_DATA")
    if not folder:
        pytest.skip("KERAS_BUCKETS_TEST_DATA is not set")
    return Path(folder).resolve()
