"""What both ends of a stream share: its name, its options, and the proof of the secret."""

import hmac
from typing import Literal

from stagewire.elastic.rendezvous.embedded import wire_pb2 as wire

SERVICE = wire.DESCRIPTOR.services_by_name["Rendezvous"].full_name
METHOD = "Attend"
NONCE = 32
#: Seconds that either end waits for the handshake.
HANDSHAKE = 10.0
#: Messages are small and rare, so gRPC need not measure the link or keep statistics.
LEAN = [("grpc.http2.bdp_probe", 0), ("grpc.enable_channelz", 0)]


def prove(
    secret: bytes, side: Literal["client", "server"], hello: wire.Hello, challenge: bytes
) -> bytes:
    """The client goes first, so a stranger gets nothing from the server to guess the secret by."""
    transcript = ascii((SERVICE, side, hello.job, hello.observer, hello.nonce, challenge))
    return hmac.digest(secret, transcript.encode(), "sha256")
