"""Stops a child of multiprocessing from taking its parent's place in the job.

Unless it is forked, such a child imports the main script again, with the same rank.
"""

import sys

from stagewire.errors import StagewireError


def refuse_reimport(action: str) -> None:
    module = sys.modules.get("multiprocessing.process")
    if module and getattr(module.current_process(), "_inheriting", False):
        raise StagewireError(
            f"a child of multiprocessing, such as a DataLoader's worker, cannot {action} while it "
            "imports the main script. Put the script's work under `if __name__ == '__main__':`, "
            "or pass multiprocessing_context='fork' to the DataLoader."
        )
