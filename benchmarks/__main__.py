"""Runs every benchmark in turn, each as a program of its own, as `python -m` does."""

import subprocess
import sys

MODULES = "round_trips", "resources", "pipelines", "launcher", "meeting", "survival"

if __name__ == "__main__":
    failed = [
        name for name in MODULES if subprocess.call([sys.executable, "-m", f"benchmarks.{name}"])
    ]
    sys.exit(f"these did not finish: {', '.join(failed)}" if failed else 0)
