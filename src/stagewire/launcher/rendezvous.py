"""`stagewire rendezvous`: the embedded service on its own, so that a job outlives any one node."""

import os
import signal
from collections.abc import Sequence

from stagewire.elastic.output.terminal import say
from stagewire.elastic.rendezvous.settings import DEFAULT_PORT, Endpoint
from stagewire.launcher import flags, values
from stagewire.launcher.flags import Flag
from stagewire.secret import REMEDY, load_secret

FLAGS = (
    Flag("host", values.host, "ADDRESS", "the address to listen on (default: all)"),
    Flag("port", values.port, "PORT", f"the port, or 0 for a free one (default {DEFAULT_PORT})"),
)

_USAGE = """\
usage: stagewire rendezvous [FLAG ...]

Serves as the --rdzv-endpoint of any number of jobs that share its secret, until it is stopped."""


def main(arguments: Sequence[str]) -> int:
    given = flags.parse_all(FLAGS, arguments, _USAGE, environment={})
    endpoint = Endpoint(given.get("host", ""), given.get("port", DEFAULT_PORT))
    secret = load_secret()

    # Before gRPC starts threads, which inherit the mask.
    stops = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    from stagewire.elastic.rendezvous.embedded.loop import run
    from stagewire.elastic.rendezvous.embedded.service import Service

    def turned_away(who: str) -> None:
        say(f"{who} has a different secret; {REMEDY}")

    service = run(Service.start(endpoint, secret, on_stranger=turned_away))
    say(f"the rendezvous listens on {Endpoint(endpoint.host or os.uname().nodename, service.port)}")
    signal.sigwait(stops)
    run(service.close())
    return 0
