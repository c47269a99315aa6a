"""Keeps alike on all stages what a model's `forward` carries from one call to the next.

Only the last chunk runs `forward` to its end, so only there is `self.memory = h.detach()` or a
lazily built mask sure to be up to date. After each call of the pipeline, its changes go to the
other stages. State that changes with every micro-batch cannot be right: the whole batch would have
changed it once, and the stages are at different micro-batches at any time.
"""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, cast

from torch import Tensor, nn

from stagewire.pipeline.changes import version
from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.group import Group
from stagewire.pipeline.reach import is_result


class Carried:
    def __init__(self, glue: Mapping[str, nn.Module], group: Group, last_stage: int) -> None:
        """`glue` has the modules that are in no layer, by name."""
        self._group = group
        self._source = group.rank_of(last_stage)
        self._places = {
            f"{path}.{name}".lstrip("."): (module, name)
            for path, module in glue.items()
            for name in sorted(
                _carried_by(cast(type, type(module)))
                | module._non_persistent_buffers_set
                | {name for name, value in vars(module).items() if isinstance(value, Tensor)}
            )
        }
        self._changes: Counter[str] = Counter()
        self._whole_passes = 0

    @contextmanager
    def watching(self, *, is_whole: bool) -> Iterator[None]:
        """Wrap any run of `forward`. `is_whole` marks a micro-batch's first on the last chunk."""
        before = self._marks() if self._group.rank == self._source else {}
        yield
        if before:
            self._whole_passes += is_whole
            for name, (value, count) in self._marks().items():
                if value is not before[name][0] or count != before[name][1]:
                    self._changes[name] += 1

    def settle(self) -> None:
        """Joint, at the end of a call."""
        changes, self._changes = self._changes, Counter()
        passes, self._whole_passes = self._whole_passes, 0
        for name, count in changes.items():
            if count >= max(2, passes):
                raise PipelineError(
                    f"the model's forward reads and changes {name} each time that it runs, but it "
                    "runs once for each micro-batch on each chunk. Change it in the training loop, "
                    "or pass it in as an argument."
                )
        group = self._group
        if self._places and group.stages > 1:
            values = {name: getattr(*self._places[name], None) for name in changes}
            values = {name: value for name, value in values.items() if is_result(value)}
            for name, value in group.broadcast(values, self._source, group.replica_ranks).items():
                if group.rank != self._source:
                    setattr(*self._places[name], value)

    def _marks(self) -> dict[str, tuple[Any, int]]:
        values = {name: getattr(*place, None) for name, place in self._places.items()}
        return {n: (v, version(v) if isinstance(v, Tensor) else 0) for n, v in values.items()}


@functools.cache
def _carried_by(kind: type) -> frozenset[str]:
    """The attributes that some method sets, and whose old value it or `forward` looks at."""
    carried, read_by_forward, written = set(), set(), set()
    for owner in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, method in vars(owner).items():
            if name.startswith("__") or not isinstance(method, FunctionType):
                continue
            code = inspect.unwrap(method).__code__
            # Disassembling is slow, and most of a library's many methods set nothing.
            if name != "forward" and dis.opmap["STORE_ATTR"] not in code.co_code[::2]:
                continue
            read, stored = _accesses(code)
            carried |= read & stored
            written |= stored
            read_by_forward |= read if name == "forward" else set()
    # A property's value is computed, and the bytecode does not say whose attribute a name is.
    return frozenset(n for n in carried | (read_by_forward & written) if not hasattr(kind, n))


@functools.cache
def _accesses(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes that `code` reads before it sets them, and those that it sets."""
    read, stored = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR":
            stored.add(instruction.argval)
        elif instruction.opname == "LOAD_ATTR" and instruction.argval not in stored:
            read.add(instruction.argval)
    return read, stored
