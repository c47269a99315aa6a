"""Counting the processors that a job may use, without importing torch."""

import os
import subprocess
import sys

# Asking the driver gives the count that the workers will see, whatever CUDA_VISIBLE_DEVICES says.
# It runs in a process of its own, because CUDA is unusable in forks of one that has started it.
_CUDA_PROBE = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0:
    print(count.value)
"""


def cpu_count() -> int:
    """The cores that this process may run on, which under a scheduler is not all of them."""
    return len(os.sched_getaffinity(0))


def gpu_count() -> int:
    """The visible CUDA devices; zero where there is no working driver."""
    probe = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _CUDA_PROBE],
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    # Libraries that are preloaded to share GPUs may print banners of their own.
    counts = [line for line in probe.stdout.splitlines() if line.isdigit()]
    return int(counts[-1]) if counts else 0
