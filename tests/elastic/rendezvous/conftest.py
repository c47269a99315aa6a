from contextlib import ExitStack

import pytest

from tests.servers import etcd, kubernetes

__all__ = ["etcd", "kubernetes"]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack
