"""`stagewire doctor`: says what works on this machine, and why the rest does not."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from stagewire.elastic.agent.attempt import describe_status
from stagewire.launcher import flags, values
from stagewire.launcher.flags import Flag
from stagewire.launcher.probes import PROBES, Finding
from stagewire.text import printable

FLAGS = (Flag("json", values.switch, help="print JSON"),)
USAGE = """\
usage: stagewire doctor [--json]

Tries each channel, GPU and collective back end. It fails if no job could run here."""

_PATIENCE = 120


def main(arguments: Sequence[str]) -> int:
    given = flags.parse_all(FLAGS, arguments, USAGE)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        findings = list(chain.from_iterable(pool.map(_probe, PROBES)))
    if given.get("json"):
        found = {subject: {"works": works, "detail": text} for subject, works, text in findings}
        print(json.dumps(found, indent=2))
    else:
        width = max(len(subject) for subject, *_ in findings)
        for subject, works, text in findings:
            print(f"{'yes' if works else 'no':<3}  {subject:<{width}}  {printable(text)}")
    working = {subject.split()[0] for subject, works, _ in findings if works}
    return 0 if working >= {"secret", "channel"} else 1


def _probe(subject: str) -> list[Finding]:
    # With -P, a user's `torch.py` or `json.py` in the current folder is not what gets tried.
    command = [sys.executable, "-P", "-m", "stagewire.launcher.probes", subject]
    try:
        probe = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        return [(subject, False, f"its probe was still running after {_PATIENCE} s")]
    findings = [
        (name, works, " ".join(text.split()))
        for name, works, text in map(json.loads, probe.stdout.splitlines())
    ]
    if probe.returncode:
        last_words = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = f"its probe {describe_status(probe.returncode)}. {last_words}"
        findings.append((subject, False, reason.strip()))
    return findings
