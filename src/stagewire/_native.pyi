"""The C++ transport. Timeouts are in seconds, and `math.inf` is none."""

from collections.abc import Callable, Sequence
from typing import Any, final

from stagewire.cuda import Driver

# What a worker thread is asked to do: the values of `Parcel.type`.
REQUEST: int
RESUMED: int
SETTLED: int
NOTICE: int
STRAY: int
LOST: int

class Handle:
    """Base class of objects that a packet sets aside instead of encoding."""

    __slots__ = ()

@final
class Packet:
    """A value, encoded for sending. It refers to its arrays' memory; sending captures them."""

    when_sent: Callable[[], object] | None  # called once the lists of `hold_until_sent` are empty
    bytes_beside: int  # of its GPU arrays; a request's count against the callee's window

    def __init__(self, value: object, rules: type, graded: list[Any] | None, /) -> None:
        """`graded` receives the tensors that `rules` took apart and that require gradients."""
    @property
    def arrays(self) -> list[Any]: ...
    @property
    def handles(self) -> list[Any]:
        """Instances of `Handle`, and arrays on a GPU."""
    @property
    def gpu_arrays(self) -> list[tuple[str, int, list[int], list[Any], int]]:
        """By library and device: those two, the places among `handles`, the arrays, and the bytes
        of the largest."""
    def hold_until_sent(self, things: list[Any], /) -> None:
        """The packet keeps the list, and empties it once it is sent."""
    def set_note(self, note: object, /) -> None:
        """Add a value of built-in types that the receiver can read without loading the rest."""

@final
class Parcel:
    """A received message, or a task for a worker thread."""

    @property
    def type(self) -> int: ...
    @property
    def id(self) -> int: ...
    @property
    def link_key(self) -> int: ...
    @property
    def failed(self) -> bool: ...
    @property
    def note(self) -> Any: ...
    @property
    def arrays(self) -> list[Any]: ...
    def load(
        self, handles: Sequence[object], find: Callable[[str], Any], graded: list[Any] | None, /
    ) -> Any:
        """The value, once. `graded` receives the copies of what the sender's did."""
    def resume(self) -> None:
        """Queue a RESUMED task with this request's link and id."""
    def reply(self, packet: Packet, failed: bool, /) -> None: ...

@final
class Link:
    """The connection to one peer. Once it has failed, operations raise that failure."""

    @property
    def key(self) -> int: ...
    def call(self, id: int, packet: Packet, timeout: float, /) -> Parcel: ...
    def start(self, id: int, packet: Packet, timeout: float, announce: bool, /) -> None:
        """Send a request. With `announce`, its end is a SETTLED task unless someone waits."""
    def collect(self, id: int, timeout: float, /) -> Parcel | None:
        """Wait for a started call and end it. None if it was ended already.

        The call stays in flight if this wait, rather than the call itself, times out.
        """
    def settled(self, id: int, /) -> bool: ...
    def forget(self, id: int, wanted: bool = False) -> None:
        """Nobody will collect the call. If its reply has handles, that becomes a STRAY task.

        A `wanted` call stays pending until it is answered, whatever its deadline.
        """
    def notify(self, packet: Packet, /) -> None:
        """Send a NOTICE task, without waiting for a slow peer."""
    def put(self, tag: int, packet: Packet, timeout: float, /) -> None: ...
    def get(self, tag: int, timeout: float, /) -> Parcel: ...
    def failure(self) -> Exception | None: ...
    def counts(self) -> dict[str, int]: ...

@final
class SharedMemory:
    """One direction of a same-host link. `Endpoint.add_shared_link` uses it up."""

    @staticmethod
    def create(arena_bytes: int, /) -> SharedMemory: ...
    @staticmethod
    def attach(memory: int, bell: int, /) -> SharedMemory: ...
    @property
    def descriptors(self) -> tuple[int, int]: ...

@final
class Endpoint:
    """One participant's links and scheduler. Descriptors that it is given are duplicated."""

    def __init__(self, handlers: int, longest_silence: float) -> None: ...
    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the endpoint."""
    def add_tcp_link(self, peer: str, socket: int, /) -> Link: ...
    def add_shared_link(
        self, peer: str, socket: int, out: SharedMemory, into: SharedMemory, /
    ) -> Link: ...
    def next_task(self, expect_more: bool, /) -> Parcel | None:
        """End this thread's task and wait for another. None: call `retire` and exit."""
    def claim_spare(self) -> bool:
        """Whether the caller is to start one more worker thread."""
    def spare_failed(self) -> None: ...
    def running_requests(self) -> int: ...
    def retire(self) -> None: ...
    def disconnect(self, reason: str, /) -> None: ...
    def stop(self) -> None: ...

@final
class Pieces:
    """Spans of memory, as they lie when they are laid end to end in a buffer."""

    def __init__(self, addresses_and_sizes: Sequence[tuple[int, int]], /) -> None: ...
    @property
    def size(self) -> int:
        """Of that buffer."""
    def chunks(self, length: int, /) -> list[Pieces]:
        """What lies in each `length` bytes of that buffer."""
    def fill_from(self, buffer: int, /) -> None:
        """Where they and the buffer are in the host's memory."""

@final
class Copier:
    """Gives work to a context's streams. `gather` is a kernel for the small copies, or 0."""

    def __init__(self, driver: Driver, context: int, /) -> None: ...
    def pack(self, pieces: Pieces, buffer: int, stream: int, gather: int, /) -> None: ...
    def unpack(self, pieces: Pieces, buffer: int, stream: int, gather: int, /) -> None: ...
    def write(self, address: int, value: int, stream: int, /) -> None:
        """32 bits. What the stream has written before is visible to whoever sees them."""

def describe_tensors(
    tensors: list[Any], empty_strided: Callable[..., Any], /
) -> tuple[bytes, Pieces, list[Any]]:
    """Their layouts, their bytes, and the dense copies that stand in for those with gaps."""

def make_tensors(
    layouts: bytes, empty_strided: Callable[..., Any], device: object, /
) -> tuple[list[Any], Pieces]: ...
def tensor_over(
    layouts: bytes, from_dlpack: Callable[..., Any], address: int, gpu: int, owner: object, /
) -> Any:
    """The first of them, at `address`. `owner` is kept for as long as anything views it."""

def begin_blocking() -> None:
    """Until `end_blocking`, let other tasks run in place of this thread's."""

def end_blocking() -> None: ...
def pool_use() -> dict[str, int]: ...
