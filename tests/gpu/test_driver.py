"""Holds the binding against the CUDA toolkit, where one is installed. No card is needed."""

import ctypes
import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import pytest

from stagewire import cuda

CSRC = Path(__file__).parents[2] / "csrc"


@pytest.fixture
def toolkit():
    for nvcc in shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc":
        if nvcc and ((home := Path(nvcc).resolve().parents[1]) / "include/cuda.h").exists():
            return home
    pytest.skip("the CUDA toolkit is not installed")


def test_symbols_arguments_and_constants_are_the_headers(toolkit):
    native = re.findall(r"\(\*(cu\w+)\)", (CSRC / "gpu/copier.h").read_text())
    assert native
    lines = [
        '#include "gpu/copier.h"',
        *(f"using F{n} = decltype(stagewire::Driver::{name});" for n, name in enumerate(native)),
        "#include <cuda.h>",
        "#define TEXT(name) #name",
        "#define EXPANDED(name) TEXT(name)",
        "template <unsigned long... Sizes> struct List {};",
        "template <class... A> List<sizeof(A)...> sizes(CUresult (*)(A...));",
        "template <class... A> List<sizeof(A)...> sizes(int (*)(A...));",
        "template <class Function> using Of = decltype(sizes(Function{}));",
    ]
    for symbol, arguments in cuda.SIGNATURES.items():
        name = symbol.removesuffix("_v2")
        sizes = ", ".join(str(ctypes.sizeof(argument)) for argument in arguments)
        lines.append(f'static_assert(!__builtin_strcmp(EXPANDED({name}), "{symbol}"));')
        lines.append(f"static_assert(__is_same(decltype(sizes({name})), List<{sizes}>));")
    for n, name in enumerate(native):
        lines.append(f"static_assert(__is_same(decltype(sizes({name})), Of<F{n}>));")
    constants = {name: value for name, value in vars(cuda).items() if name.startswith("CU")}
    lines += (f"static_assert({name} == {value});" for name, value in constants.items())
    includes = f"-I{toolkit}/include", f"-I{CSRC}"
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_the_copying_kernel_assembles(toolkit, tmp_path):
    code = resources.files("stagewire.transport.gpu") / "gather.ptx"
    subprocess.run([toolkit / "bin/ptxas", "-arch=sm_90", "-o", tmp_path / "out", code], check=True)
