"""The agent of `elastic.launch`, which leaves its outcome in a file for the program that waits."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from stagewire.elastic.agent import agent
from stagewire.errors import SettingError, StagewireError
from stagewire.launcher.run import parse_job
from stagewire.linux import die_with


def main(folder: str, caller: str, *arguments: str) -> None:
    die_with(int(caller))
    try:
        outcome = asdict(agent.run(parse_job(arguments, os.environ)))
    except StagewireError as error:
        outcome = {"error": str(error), "usage": isinstance(error, SettingError)}
    except KeyboardInterrupt:  # The caller has had it too.
        return
    Path(folder, "outcome").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
