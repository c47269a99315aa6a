import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_single_thread():
    """Ranks are threads here, and would fight over the cores if each had a pool of its own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
