from tests.launcher.launch import free_port, launch
from tests.servers import etcd, kubernetes

__all__ = ["etcd", "free_port", "kubernetes", "launch"]
