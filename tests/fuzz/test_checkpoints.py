"""A damaged checkpoint loads as it was saved, or is refused with a `CheckpointError`.

Checksums stop nearly all damage at the door. To reach what lies behind them, two of the tests make
them right again, as a program with a bug would.
"""

import json
import resource
import zlib
from contextlib import closing

import numpy as np
import pytest
import torch

from stagewire.checkpoints import CheckpointError
from stagewire.checkpoints.manifest import MANIFEST
from stagewire.checkpoints.tensor_file import TensorFile
from stagewire.checkpoints.torch_values import read_tensor
from tests.checkpoints.test_format import load, save
from tests.fuzz.mutations import fuzz, mutate, mutate_tree
from tests.transport.peers import MIB, memory

# torch and NumPy only warn of some odd values.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def capped_memory():
    """A compressed sparse tensor takes memory for each of its rows, however empty they are."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (memory("VmData") + 512 * MIB, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.fixture
def files(tmp_path):
    """The manifest and the tensors of a checkpoint that has a value of every kind."""
    folder = save(
        tmp_path,
        plain=torch.arange(6.0).reshape(2, 3),
        empty=torch.empty(0, 3),
        sparse=torch.eye(2).to_sparse_csr(),
        pairs=torch.tensor([1j], dtype=torch.complex128),
        numpy=(np.arange(3), np.float32(0.5)),
        torch=[torch.Size([1]), torch.int8, torch.device("cpu")],
        python={1: {b"x", 2j}, "inf": float("inf")},
    )
    return tmp_path / MANIFEST, next(folder.iterdir())


def loads(directory):
    try:
        return load(directory)
    except CheckpointError:
        return None


def overwrite(path, data):
    """In place: some file systems flush a file that is emptied and written again."""
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()


def test_damaged_bytes_never_load_as_other_values(tmp_path, files):
    wanted, originals = repr(load(tmp_path)), {path: path.read_bytes() for path in files}

    def trial(random):
        overwrite(path := random.choice(files), mutate(originals[path], random))
        got = loads(tmp_path)
        assert got is None or repr(got) == wanted
        overwrite(path, originals[path])
        return got is None

    assert True in fuzz(trial, 300)


def test_a_wrong_manifest_with_the_right_checksum(tmp_path, files):
    original = json.loads(files[0].read_text())
    del original["checksum"]

    def trial(random):
        manifest = mutate_tree(original, random)
        if isinstance(manifest, dict):
            text = json.dumps(manifest, separators=(",", ":"), sort_keys=True)
            manifest = manifest | {"checksum": zlib.crc32(text.encode())}
        overwrite(files[0], json.dumps(manifest).encode())
        return loads(tmp_path) is None

    assert fuzz(trial, 300) == {False, True}


def test_a_wrong_safetensors_header(files):
    """Pretrained weights come with no checksums at all."""
    original = (path := files[1]).read_bytes()
    end = 8 + int.from_bytes(original[:8], "little")
    header = json.loads(original[8:end])

    def trial(random):
        text = json.dumps(mutate_tree(header, random)).encode()
        rewritten = len(text).to_bytes(8, "little") + text + original[end:]
        overwrite(path, rewritten if random.random() < 0.8 else mutate(original, random))
        try:
            with closing(TensorFile(path)) as file:
                for stored in file.tensors.values():
                    assert read_tensor(stored).nbytes == stored.nbytes <= len(original)
        except CheckpointError:
            return False
        return True

    assert fuzz(trial, 600) == {False, True}
