"""Makes every process load the sanitized native module, whichever one is installed."""

import os
import sys
from importlib.machinery import PathFinder


class Sanitized:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "stagewire._native":
            return None
        if spec := PathFinder.find_spec(name, [os.environ["SANITIZED_BUILD"]]):
            return spec
        raise ImportError("the sanitized native module has not been built")


sys.meta_path.insert(0, Sanitized)
