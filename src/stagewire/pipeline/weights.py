"""One rank's share of the weights, kept consistent with the shares of the other ranks."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.group import Group
from stagewire.pipeline.layout import Layout


class Weights:
    def __init__(self, layout: Layout, group: Group) -> None:
        self._group = group
        self.parameters = [w for w in layout.parameters if group.rank in w.ranks]
        self._tied = [w for w in self.parameters if len(w.ranks) > 1]
        self._tied_buffers = [
            w for w in layout.buffers if group.rank in w.ranks and len(w.ranks) > 1
        ]
        self._foreign = {
            w.name: weakref.ref(w.tensor) for w in layout.parameters if group.rank not in w.ranks
        }
        self._adopt_first_ranks_values(layout)

    def _adopt_first_ranks_values(self, layout: Layout) -> None:
        """Whatever the seeds were, train rank 0's model, as DistributedDataParallel does."""
        rank = self._group.rank
        for weight in chain(layout.parameters, layout.buffers):
            if rank == 0:
                self._group.broadcast(weight.tensor.detach(), 0, among=weight.ranks)
            elif rank in weight.ranks:
                value = self._group.broadcast(None, 0)
                # An expanded buffer cannot be written to, and is nearly always equal already.
                if value.is_sparse or not torch.equal(value, weight.tensor):
                    weight.tensor.detach().copy_(value)

    @contextmanager
    def collecting_gradients(self) -> Iterator[None]:
        """Wrap one step's passes; afterwards every copy of a tied weight has the whole gradient."""
        # Earlier steps' gradients are already sums over the copies, and must not be summed again.
        earlier = [weight.tensor.grad for weight in self._tied]
        for weight in self._tied:
            weight.tensor.grad = None
        untouched = self._foreign_without_gradients()
        versions = [weight.tensor._version for weight in self._tied_buffers]

        yield

        if reached := untouched - self._foreign_without_gradients():
            raise PipelineError(
                f"stage {self._group.rank} used {min(reached)}, which belongs to another stage. "
                "Make it an attribute of the layer that uses it, so that it is tied; loss_fn may "
                "use only the last stage's parameters."
            )
        for weight, version in zip(self._tied_buffers, versions, strict=True):
            if weight.tensor._version != version:
                raise PipelineError(
                    f"the buffer {weight.name} changed, but stages {weight.ranks} each have a copy "
                    "of it: choose a split that keeps its users on one stage"
                )
        for weight, total in zip(self._tied, earlier, strict=True):
            # Adding in rank order makes the copies equal to the last bit, so they never drift.
            for part in self._group.gather(weight.tensor.grad, among=weight.ranks):
                total = _add(total, part)
            weight.tensor.grad = total

    def _foreign_without_gradients(self) -> set[str]:
        return {
            name
            for name, reference in self._foreign.items()
            if (parameter := reference()) is not None and parameter.grad is None
        }

    def gradient_norm(self, order: float) -> Tensor:
        """The norm of all the model's gradients, counting a tied weight once."""
        norms = [
            _norm(weight.tensor.grad, order)
            for weight in self.parameters
            if weight.tensor.grad is not None and weight.ranks[0] == self._group.rank
        ]
        shares = self._group.gather(_norm(torch.stack(norms), order) if norms else None)
        present = [share for share in shares if share is not None]
        return _norm(torch.stack(present), order) if present else torch.zeros(())


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if total is None or part is None:
        return part if total is None else total
    return part + total if total.is_sparse and not part.is_sparse else total.add_(part)


def _norm(tensor: Tensor, order: float) -> Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    if values.numel() == 0:
        return torch.zeros(())  # torch refuses the infinity norm of nothing.
    wide = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, order, dtype=wide)
    return norm
