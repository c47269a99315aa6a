"""Sums the gradients of weights that several chunks use, so that their copies never drift apart.

Every stage adds the same parts in the same order, that of the chunks. Small gradients all travel
in one message to each peer. A large one is exchanged piece by piece and summed in place, so that a
tied embedding needs no second copy of itself, and each piece is added while it is in the cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagewire.pipeline.errors import PipelineError
from stagewire.pipeline.gradients.parts import Parts, add_up, empty_gradient
from stagewire.pipeline.group import Group

_PIECE_BYTES = 1 << 20
_GPU_PIECE_BYTES = 16 << 20  # There is no cache to stay in, and each piece costs launches.
# How many pieces are on their way while one is added, to cover the link's delay.
_AHEAD = 4
# Stands in a message for a part that follows in pieces.
_LARGE = True

_Offer = dict[int, Any]  # by chunk: the part, _LARGE or None


def sum_tied(tied: Sequence[Parts], group: Group) -> None:
    """Give each of these weights its whole gradient. Joint among the stages that hold them."""
    own = [
        {chunk: parts.take(chunk) for chunk in parts.chunks}
        if parts.weight.tensor.requires_grad
        else None
        for parts in tied
    ]
    for parts, mine, offers in zip(tied, own, _exchange_offers(tied, own, group), strict=True):
        weight = parts.weight
        frozen = [stage for stage, offer in offers.items() if offer is None]
        if frozen and len(frozen) < len(offers):
            raise PipelineError(
                f"stages {weight.stages} each have a copy of {weight.name}, but only some are "
                f"frozen (stage {min(frozen)}'s is): set requires_grad alike on every rank"
            )
        if mine is None:
            continue
        offered = {chunk: part for offer in offers.values() for chunk, part in offer.items()}
        if any(part is _LARGE for part in offered.values()):
            weight.tensor.grad = _sum_in_pieces(weight.tensor, mine, offers, group)
        else:
            weight.tensor.grad = _sum_at_once(weight.tensor, mine, offered)


def _exchange_offers(
    tied: Sequence[Parts], own: Sequence[_Offer | None], group: Group
) -> list[dict[int, Any]]:
    """For each weight, what each of its stages has: an offer, or None if it is frozen there."""
    offers: list[dict[int, Any]] = []
    shared: dict[int, list[int]] = {}
    for index, (parts, mine) in enumerate(zip(tied, own, strict=True)):
        offers.append({group.stage: mine and {chunk: _offer(mine[chunk]) for chunk in mine}})
        for stage in parts.weight.stages:
            if stage != group.stage:
                shared.setdefault(stage, []).append(index)
    for stage, indices in shared.items():
        _send(group, stage, [offers[index][group.stage] for index in indices])
    for stage, indices in shared.items():
        for index, offer in zip(indices, _receive(group, stage), strict=True):
            offers[index][stage] = offer
    return offers


def _offer(part: Tensor | None) -> Any:
    if part is None:
        return None
    return _LARGE if part.layout is torch.strided and part.nbytes > _PIECE_BYTES else part


def _sum_at_once(weight: Tensor, mine: _Offer, offered: _Offer) -> Tensor | None:
    every = sorted((offered | mine).items())
    total = add_up(part for _, part in every)
    if total is None or total.layout is not torch.strided:
        return total
    # Fused optimizers count on a gradient having its weight's strides, which a message may lose.
    local = (part for part in mine.values() if part is not None and part.layout is torch.strided)
    if (result := next(local, None)) is None:
        result = empty_gradient(weight)
    return result.copy_(total)


def _sum_in_pieces(weight: Tensor, mine: _Offer, offers: dict[int, _Offer], group: Group) -> Tensor:
    """Sparse parts are made dense first, here as in `add_up`."""
    local = {chunk: part.to_dense() for chunk, part in sorted(mine.items()) if part is not None}
    total = next(iter(local.values())) if local else empty_gradient(weight)
    peers = [stage for stage in offers if stage != group.stage]
    senders = [stage for stage in peers if any(part is not None for part in offers[stage].values())]
    piece_bytes = _GPU_PIECE_BYTES if total.is_cuda else _PIECE_BYTES
    rows = max(1, piece_bytes * len(total) // total.nbytes)
    cut = {chunk: part.split(rows) for chunk, part in local.items()}
    results = cut[min(cut)] if cut else total.split(rows)

    for step in range(len(results) + _AHEAD):
        if cut and peers and step < len(results):
            message = {chunk: pieces[step] for chunk, pieces in cut.items()}
            for stage in peers:
                _send(group, stage, message)
        if (index := step - _AHEAD) < 0:
            continue
        terms = {chunk: pieces[index] for chunk, pieces in cut.items()}
        for stage in senders:
            terms |= _receive(group, stage)
        ordered = [terms[chunk] for chunk in sorted(terms)]
        # The first two terms commute, which saves a copy when the second is the result's memory.
        if len(ordered) > 1 and ordered[1] is results[index]:
            ordered[:2] = ordered[1], ordered[0]
        if (piece := add_up(ordered)) is not results[index]:
            results[index].copy_(piece)
    return total


def _send(group: Group, stage: int, value: Any) -> None:
    group.broadcast(value, group.rank, among=[group.rank_of(stage)])


def _receive(group: Group, stage: int) -> Any:
    return group.broadcast(None, group.rank_of(stage))
