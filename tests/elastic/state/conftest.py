from tests.launcher.launch import free_port
from tests.launcher.test_hosts import network

__all__ = ["free_port", "network"]
