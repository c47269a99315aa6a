"""How a worker tells the launcher that it is still getting somewhere."""

import time
from functools import cache

from stagewire.elastic.inside.pulse import TIME, open_pulse

_header = cache(open_pulse)


def progress() -> None:
    """Reports progress. Call it once a step; without a progress deadline it does nothing.

    It is one write to shared memory. The deadline applies to a worker from its first call on.
    """
    if (header := _header()) is not None:
        header[TIME] = time.monotonic()
