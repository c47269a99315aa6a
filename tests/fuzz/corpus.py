"""Writes the inputs that reader.cpp starts from, into a directory."""

import sys
from pathlib import Path

from tests.transport.forger import fragment, message, tensor
from tests.transport.peers import KIB

SMALL = message(b"payload", tensor(3) + b"abc", tensor(0))
CARRIED = message(b"", tensor(5000, 0, carrier=1), tensor(4 * KIB, 8 * KIB, carrier=1))
INPUTS = [
    b"\1" + fragment(SMALL) + fragment(CARRIED),
    b"\1" + fragment(SMALL[:30], 1) + fragment(CARRIED[:50], 2) + fragment(SMALL[30:], 1),
    b"\1" + fragment(CARRIED[:50]) + fragment(b"") + fragment(CARRIED),
    # The zeros that follow complete these two.
    b"\0" + fragment(message(b"", tensor(40 * KIB)), size=48 + 40 * KIB),
    b"\0" + fragment(message(bytes(80 * KIB)))[:32],
]

if __name__ == "__main__":
    for number, data in enumerate(INPUTS):
        Path(sys.argv[1], f"start-{number}").write_bytes(data)
