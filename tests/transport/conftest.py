import pytest

from tests.transport.peers import ROUTES, pair_on, reserved_address


def pytest_configure(config):
    config.addinivalue_line("markers", "unsanitized: `make sanitize` leaves it out")


@pytest.fixture(scope="module", params=ROUTES)
def pair(request):
    """Two ranks in this process, once on each route. A module's tests share them."""
    with pair_on(request.param) as pair:
        yield pair


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def address():
    with reserved_address() as address:
        yield address
