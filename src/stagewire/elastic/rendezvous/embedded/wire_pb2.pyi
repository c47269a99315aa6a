from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("hello", "proof", "put", "delete", "get", "watch")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    GET_FIELD_NUMBER: _ClassVar[int]
    WATCH_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    proof: bytes
    put: Operation
    delete: Operation
    get: Operation
    watch: Operation
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., proof: _Optional[bytes] = ..., put: _Optional[_Union[Operation, _Mapping]] = ..., delete: _Optional[_Union[Operation, _Mapping]] = ..., get: _Optional[_Union[Operation, _Mapping]] = ..., watch: _Optional[_Union[Operation, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("job", "nonce", "linger", "observer")
    JOB_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    LINGER_FIELD_NUMBER: _ClassVar[int]
    OBSERVER_FIELD_NUMBER: _ClassVar[int]
    job: str
    nonce: bytes
    linger: float
    observer: bool
    def __init__(self, job: _Optional[str] = ..., nonce: _Optional[bytes] = ..., linger: _Optional[float] = ..., observer: bool = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("serial", "item")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    ITEM_FIELD_NUMBER: _ClassVar[int]
    serial: int
    item: Item
    def __init__(self, serial: _Optional[int] = ..., item: _Optional[_Union[Item, _Mapping]] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("key", "revision", "value", "job")
    KEY_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    key: str
    revision: str
    value: bytes
    job: str
    def __init__(self, key: _Optional[str] = ..., revision: _Optional[str] = ..., value: _Optional[bytes] = ..., job: _Optional[str] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    def __init__(self, items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Batch(_message.Message):
    __slots__ = ("replies",)
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    def __init__(self, replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("serial", "challenge", "proof", "done", "conflict", "snapshot", "change", "closing", "stranger", "batch")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    CONFLICT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    STRANGER_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    serial: int
    challenge: bytes
    proof: bytes
    done: Item
    conflict: Nothing
    snapshot: Snapshot
    change: Item
    closing: Nothing
    stranger: str
    batch: Batch
    def __init__(self, serial: _Optional[int] = ..., challenge: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., done: _Optional[_Union[Item, _Mapping]] = ..., conflict: _Optional[_Union[Nothing, _Mapping]] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ..., change: _Optional[_Union[Item, _Mapping]] = ..., closing: _Optional[_Union[Nothing, _Mapping]] = ..., stranger: _Optional[str] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ...) -> None: ...
