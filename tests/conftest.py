import gc
import os
import secrets
from contextlib import closing

import pytest

from tests.jobs import Job


def pytest_configure():
    # Tests neither read nor make the user's own secret.
    os.environ["STAGEWIRE_SECRET"] = secrets.token_hex()
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks.


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Or each of the tests' many collections would search all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def job():
    with closing(Job()) as job:
        yield job


@pytest.fixture(params=["shm", "tcp"])
def channel(request, monkeypatch):
    """Runs the test once on each channel."""
    monkeypatch.setenv("STAGEWIRE_CHANNELS", request.param)
    return request.param
