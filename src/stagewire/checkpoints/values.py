"""Python values as JSON, exactly and with nothing pickled.

`null`, booleans, integers, finite floats, strings and lists stand for themselves. Every JSON object
has one key, a tag that says what its content is. Tensors are tags too, which the caller supplies.
"""

import base64
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stagewire.checkpoints.errors import CheckpointError

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, name: str, other: Callable[[Any, str], Any]) -> Any:
    """`other(value, name)` encodes what plain Python lacks, or returns `NotImplemented`."""
    try:
        return _encode(value, name, other)
    except RecursionError:
        raise CheckpointError(f"cannot save {name}: it contains itself") from None


def _encode(value: Any, name: str, other: Callable[[Any, str], Any]) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if (encoded := other(value, name)) is not NotImplemented:
        return encoded
    if type(value) is complex:
        return {"complex": repr(value)}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        pairs = [
            [_encode(key, name, other), _encode(member, f"{name}/{key}", other)]
            for key, member in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if type(value) in (list, *_COLLECTIONS.values()):
        members = [_encode(member, f"{name}/{i}", other) for i, member in enumerate(value)]
        if isinstance(value, set | frozenset):
            members.sort(key=repr)  # Their own order differs from process to process.
        return members if type(value) is list else {type(value).__name__: members}
    raise CheckpointError(
        f"cannot save {name}, a {type(value).__qualname__}: a checkpoint pickles nothing, and "
        "holds only tensors, numbers, strings, bytes, and lists, tuples, sets and dicts of them"
    )


def decode(encoded: Any, others: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`others` rebuilds the value of each further tag from its decoded content."""
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "complex": complex,
        "bytes": base64.b64decode,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        **_COLLECTIONS,
        **others,
    }

    def visit(encoded: Any) -> Any:
        if isinstance(encoded, list):
            return [visit(member) for member in encoded]
        if not isinstance(encoded, dict):
            return encoded
        [(tag, content)] = encoded.items()
        if tag not in builders:
            raise CheckpointError(f"the checkpoint holds a {tag!r} value: upgrade Stagewire")
        return builders[tag](visit(content))

    return visit(encoded)


def tensors_in(encoded: Any) -> Iterator[str]:
    """The names of the stored tensors that a value refers to."""
    if isinstance(encoded, list):
        for member in encoded:
            yield from tensors_in(member)
    elif isinstance(encoded, dict):
        [(tag, content)] = encoded.items()
        yield from [content] if tag == "tensor" else tensors_in(content)
