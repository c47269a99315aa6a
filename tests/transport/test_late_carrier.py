"""Builds and runs late_carrier.cpp, since no carrier in the product completes asynchronously."""

import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("late_carrier.cpp")
CSRC = Path(__file__).parents[2] / "csrc"
SCENARIOS = re.findall(r"^void (\w+)\(Scene& scene\)", SOURCE.read_text(), re.MULTILINE)


def run(*command):
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return ended.returncode, ended.stderr


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Set CXXFLAGS=-fsanitize=thread, or =address, to look for races and stale pointers."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(compiler[0]):
        pytest.skip("there is no C++ compiler")
    compiler += [
        "-std=c++20",
        "-pthread",
        f"-I{CSRC}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    folder = tmp_path_factory.mktemp("late_carrier")
    core = sorted(path for path in CSRC.glob("*/*.cpp") if path.parent.name != "python")
    # Two translation units: parsing the standard headers for each file takes far longer.
    (folder / "core.cpp").write_text("".join(f'#include "{path}"\n' for path in core))
    units = {folder / "core.o": folder / "core.cpp", folder / "test.o": SOURCE}
    with ThreadPoolExecutor() as pool:
        for status, errors in pool.map(lambda o: run(*compiler, "-c", units[o], "-o", o), units):
            assert status == 0, errors
    status, errors = run(*compiler, *units, "-o", folder / "program")
    assert status == 0, errors
    return folder / "program"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_carrier_that_completes_later(program, scenario):
    assert run(program, scenario) == (0, "")
