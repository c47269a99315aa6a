"""`stagewire launch`: `run` for scripts that read their local rank from an argument."""

from collections.abc import Sequence

from stagewire.launcher import run


def main(arguments: Sequence[str]) -> int:
    return run.main(arguments, legacy=True)
