"""Spreads the writing of entries that several ranks hold, so that each is written once."""

from collections.abc import Mapping, Sequence

Key = tuple[str, str]


def share_out(offers: Sequence[Mapping[Key, int]]) -> list[set[Key]]:
    """Who writes each entry: of the ranks that hold it, the one with the least to write so far."""
    holders: dict[Key, list[int]] = {}
    for rank, offer in enumerate(offers):
        for key in offer:
            holders.setdefault(key, []).append(rank)
    shares: list[set[Key]] = [set() for _ in offers]
    loads = [0] * len(offers)
    for key in sorted(holders, key=lambda k: (len(holders[k]), -offers[holders[k][0]][k])):
        rank = min(holders[key], key=loads.__getitem__)
        shares[rank].add(key)
        loads[rank] += offers[rank][key]
    return shares
