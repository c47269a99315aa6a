"""What the fork server imports. Its children's collections skip, and so share, that heap."""

import atexit
import gc
from importlib import import_module

gc.disable()  # Imports make little garbage, and looking for it slows them by a quarter.
for name in "pytest", "hypothesis.strategies", "torch._dynamo", "stagewire.pipeline", "tests.jobs":
    import_module(name)
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.
