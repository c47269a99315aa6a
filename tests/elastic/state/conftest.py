import pytest

from stagewire.elastic.state import identity
from tests.launcher.launch import free_port
from tests.launcher.test_hosts import network

__all__ = ["free_port", "network"]


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    identity._made.clear()
