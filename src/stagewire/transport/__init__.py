"""The Python half of the transport: forming groups, and turning values into messages.

RPC and pipelines each run on a group of their own, so that they can share a process.
"""

from stagewire.transport.streams import Streams

__all__ = ["Streams"]
