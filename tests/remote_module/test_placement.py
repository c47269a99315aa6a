import pytest
import torch

from stagewire.remote_module.placement import device_on, parse


@pytest.mark.parametrize(
    ("text", "worker", "device"),
    [
        ("worker1/cpu", "worker1", "cpu"),
        ("worker1", "worker1", "cpu"),
        ("ps:0/cuda:1", "ps:0", "cuda:1"),
        ("rank:1/cuda:0", 1, "cuda:0"),
        ("rank:0", 0, "cpu"),
        ("7", "7", "cpu"),
    ],
)
def test_placements(text, worker, device):
    assert parse(text) == (worker, torch.device(device))


@pytest.mark.parametrize(
    ("error", "text"),
    [
        *((ValueError, text) for text in ["", "/cpu", "w/cuda:0/x", "rank:x/cpu", "rank:-1"]),
        *((RuntimeError, text) for text in ["w/", "w/gpu", "w/cpu2"]),
        (TypeError, 1),
    ],
)
def test_a_bad_placement_is_quoted(error, text):
    with pytest.raises(error, match=f"remote_device.*{text!r}"):
        parse(text)


@pytest.mark.parametrize(
    ("given", "device"),
    [("meta", "cpu"), ("cuda:1", "cuda:1"), ("w/meta", "meta"), (torch.device("meta"), "meta")],
)
def test_a_device_alone_will_do_for_an_existing_module_unless_it_is_the_owners_name(given, device):
    assert device_on("meta", given) == torch.device(device)
