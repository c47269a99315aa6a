"""Every scenario runs on the stand-in. Where there is a card, it runs on that too."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stagewire.cuda import count_devices
from tests.gpu.sessions import CHANNELS, Setup

_SOURCES = Path(__file__).parent / "stand_in"
# Otherwise, whatever asks torch about CUDA while the fork server imports it would start CUDA there.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    library = tmp_path_factory.mktemp("stand_in") / "libcuda.so.1"
    source = _SOURCES / "driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", library, source], check=True)
    return Setup("cupy", str(library))


def _card_with(library):
    if not count_devices():
        pytest.skip("there is no GPU")
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    if library == "torch" and not torch.backends.cuda.is_built():
        pytest.skip("this torch was built without CUDA")
    return Setup(library)


@pytest.fixture(scope="session")
def card():
    return _card_with("torch")


@pytest.fixture(scope="session", params=["stand_in", "card"])
def with_torch(request):
    if request.param == "card":
        return request.getfixturevalue("card")
    library, home = request.getfixturevalue("stand_in").library, Path(torch.__file__).parent
    hooks, source = Path(library).with_name("hooks.so"), _SOURCES / "torch_cuda.cpp"
    flags = "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"
    subprocess.run(["c++", *flags, "-o", hooks, source, "-lc10", "-ltorch_cpu"], check=True)
    return Setup("torch", library, str(hooks))


@pytest.fixture(scope="module", params=["stand_in", "card_torch", "card_cupy"])
def setup(request):
    if request.param == "stand_in":
        return request.getfixturevalue("stand_in")
    return _card_with(request.param.removeprefix("card_"))


@pytest.fixture(scope="module", params=CHANNELS)
def gpu_channel(request, setup):
    if request.param == "nccl" and not setup.library:
        _card_with("nccl")
    return request.param


@pytest.fixture(scope="module", params=["one_card", "two_cards"])
def apart(request, setup):
    if request.param == "one_card":
        return False
    if not setup.library and not _have_peer_access():
        pytest.skip("there are no two GPUs with peer access")
    return True


@functools.cache
def _have_peer_access():
    """Asked in another process, since it starts CUDA."""
    code = "import torch; assert torch.cuda.can_device_access_peer(0, 1)"
    command = sys.executable, "-c", code
    return count_devices() > 1 and not subprocess.run(command, capture_output=True).returncode
