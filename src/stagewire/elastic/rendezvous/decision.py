"""What a job does next: a pure function from the board and the entries to the next board.

    GATHERING ──> RUNNING ──> STOPPING ──> GATHERING ...
                     └──> SUCCEEDED  └──> FAILED

STOPPING lasts until every seat is given up: its node has raised its ticket, or its entry is gone,
which happens only after the node has had to kill its workers. So two groups never run together.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stagewire.elastic.rendezvous.events import Cause
from stagewire.elastic.rendezvous.records import Board, Entry, Fate, Phase, Seat, Tally
from stagewire.elastic.rendezvous.settings import MOST_NODES

MOST_REPORTS = 4


@dataclass
class Sighting:
    """An entry, and when the deciding node saw things happen to it, on its own clock."""

    entry: Entry
    arrived: float
    heard: float


#: In order of each entry's last change, heartbeats aside.
Sightings = Mapping[str, Sighting]


def decide(board: Board, nodes: Sightings, now: float, last_call: float) -> tuple[Board, float]:
    """The next board, and the time when the answer changes even if the entries do not."""
    if board.phase in (Phase.RUNNING, Phase.STOPPING):
        board = _judge(_take_reports(_take_fates(board, nodes), nodes), nodes)
    if board.ended:
        return board, math.inf
    candidates, refused = _line_up(board, nodes)
    board = replace(board, refused=refused)
    room = min(board.terms.max_nodes, MOST_NODES)
    newcomers = [name for name in candidates if name not in board.ranks]
    # Those who come close together get in together, but nobody waits once the group is full.
    due = max((nodes[name].arrived + last_call for name in newcomers), default=now)
    if len(candidates) >= room:
        due = now

    if board.phase is Phase.GATHERING:
        here = len(candidates)
        noun, verb = ("node", "is") if here == 1 else ("nodes", "are")
        if here < board.terms.min_nodes:
            remark = f"{here} of the {board.terms.min_nodes} nodes needed {verb} here"
            return replace(board, remark=remark), math.inf
        if now < due:
            return replace(board, remark=f"{here} {noun} {verb} here; more may come"), due
        return decide(_form(board, candidates[:room], nodes), nodes, now, last_call)
    if board.phase is Phase.STOPPING or not newcomers:
        return replace(board, remark="the previous group has yet to stop"), math.inf
    if len(board.seats) >= room:
        remark = f"the group is full, so this node is a spare, one of {len(newcomers)}"
        return replace(board, remark=remark), math.inf
    if any(seat.fate is Fate.FINISHED for seat in board.seats):
        return replace(board, remark="the job is finishing"), math.inf
    if now < due:
        return replace(board, remark="the running group is about to grow"), due
    hosts = _some([nodes[name].entry.member.host for name in newcomers])
    growing = replace(board, phase=Phase.STOPPING, cause=Cause.GROWTH, reason=f"{hosts} joined")
    return decide(replace(growing, orderly=True), nodes, now, last_call)


def _take_fates(board: Board, nodes: Sightings) -> Board:
    def fate(seat: Seat) -> Fate:
        if seat.fate in (Fate.FINISHED, Fate.DEPARTED):
            return seat.fate
        gone = Fate.FAILED if seat.fate is Fate.FAILED else Fate.DEPARTED
        if seat.node not in nodes:
            return gone
        entry = nodes[seat.node].entry
        if entry.seated == seat.ticket:
            if entry.finished:
                return Fate.FINISHED
            if entry.lapsed:
                return gone
            if entry.report:
                return Fate.FAILED
        unasked = entry.ticket > seat.ticket and board.phase is Phase.RUNNING
        return gone if entry.leaving or unasked else seat.fate

    seats = (s if (new := fate(s)) is s.fate else s._replace(fate=new) for s in board.seats)
    return replace(board, seats=tuple(seats))


def _take_reports(board: Board, nodes: Sightings) -> Board:
    tickets = {seat.node: seat.ticket for seat in board.seats}
    entries = {name: n.entry for name, n in nodes.items() if n.entry.seated == tickets.get(name)}
    # The order in which the store heard of each node's trouble, which needs no clock.
    order = [
        name
        for name in dict.fromkeys([*board.troubled, *entries])
        if name not in entries or _is_troubled(entries[name])
    ]
    board = replace(board, troubled=tuple(order[:MOST_REPORTS]))
    new = {name: entry.report for name, entry in entries.items() if entry.report}
    if not new:
        return board
    generation = board.tally.generation
    reports = {**board.reports, **new} if board.failed_in == generation else new
    places = {name: place for place, name in enumerate(order)}
    ranked = sorted(reports.items(), key=lambda r: (r[1].consequence, places.get(r[0], math.inf)))
    return replace(board, reports=dict(ranked[:MOST_REPORTS]), failed_in=generation)


def _is_troubled(entry: Entry) -> bool:
    return not entry.report.consequence if entry.report else entry.troubled


def _judge(board: Board, nodes: Sightings) -> Board:
    if all(seat.fate is Fate.FINISHED for seat in board.seats):
        return replace(board, phase=Phase.SUCCEEDED, reason="all workers succeeded")
    departed = [
        f"node {rank} ({seat.member.host})"
        for rank, seat in enumerate(board.seats)
        if seat.fate is Fate.DEPARTED
    ]
    blameless = board.phase is Phase.STOPPING and board.cause is not Cause.FAILURE
    # When a node dies, workers elsewhere fail long before it is missed. That is not their fault.
    if departed:
        reason = f"{_some(departed)} left or lost touch"
        if board.phase is Phase.RUNNING:
            board = replace(board, orderly=all(_still_runs(seat, nodes) for seat in board.seats))
        board = replace(board, phase=Phase.STOPPING, cause=Cause.DEPARTURE, reason=reason)
    elif not blameless and (failures := board.failures(board.tally.generation)):
        first = failures[0]
        who = f"rank {first.rank} on {first.host}" if first.rank >= 0 else first.host
        reason = f"{who} {first.summary}"
        board = replace(board, phase=Phase.STOPPING, cause=Cause.FAILURE, reason=reason)
        board = replace(board, orderly=False)

    if board.phase is Phase.RUNNING or any(
        seat.node in nodes and nodes[seat.node].entry.ticket <= seat.ticket for seat in board.seats
    ):
        return board
    spent = board.cause is Cause.FAILURE and board.tally.restarts >= board.terms.max_restarts
    return replace(board, phase=Phase.FAILED if spent else Phase.GATHERING)


def _still_runs(seat: Seat, nodes: Sightings) -> bool:
    entry = nodes[seat.node].entry if seat.node in nodes else None
    troubled = entry and entry.seated == seat.ticket and (entry.lapsed or entry.report)
    return entry is not None and entry.ticket == seat.ticket and not troubled


def _line_up(board: Board, nodes: Sightings) -> tuple[list[str], dict[str, str]]:
    """Who may be in the next group, in order of rank, and who may never be."""

    def precedence(name: str) -> tuple[float, ...]:
        if name in board.ranks:
            return 0, board.ranks[name]
        entry = nodes[name].entry
        return 1, -entry.tally.generation, entry.rank or 0, nodes[name].arrived

    def alive_at(name: str) -> float:
        return math.inf if name == board.leader else nodes[name].heard

    # An entry may have outlived its node. Nobody is refused on its account until it shows life.
    staying = sorted((name for name in nodes if not nodes[name].entry.leaving), key=precedence)
    agreeing = [name for name in staying if nodes[name].entry.terms == board.terms]
    life = max(map(alive_at, agreeing), default=-math.inf)
    refused = {
        name: f"this node has {node.entry.terms}, but the job has {board.terms}; "
        "give every node the same, or give a new job another --rdzv-id"
        for name, node in nodes.items()
        if node.entry.terms != board.terms and life > node.arrived
    }
    if board.phase is Phase.GATHERING:
        agreeing = [
            name for name in agreeing if nodes[name].entry.ticket > nodes[name].entry.seated
        ]
    if not board.terms.fixed_ranks:
        return agreeing, refused
    holders: dict[int, str] = {}
    for name in agreeing:
        rank = nodes[name].entry.rank or 0
        holder = holders.setdefault(rank, name)
        if holder != name and alive_at(holder) > nodes[name].arrived:
            refused[name] = (
                f"--node-rank {rank} is taken, by {nodes[holder].entry.member.host}; "
                "give each node its own (the default is 0)"
            )
    return [holders[rank] for rank in sorted(holders)], refused


def _form(board: Board, names: list[str], nodes: Sightings) -> Board:
    entries = [nodes[name].entry for name in names]
    last = max([board.tally, *(entry.tally for entry in entries)], key=lambda t: t.generation)
    if last is not board.tally:
        board = replace(board, cause=Cause.DEPARTURE, reason="the rendezvous was restarted")
    failed = board.cause is Cause.FAILURE
    resized = board.cause is not None and not failed
    return replace(
        board,
        phase=Phase.RUNNING,
        troubled=(),
        tally=Tally(last.generation + 1, last.restarts + failed, last.resizes + resized),
        seats=tuple(Seat(n, e.ticket, e.member) for n, e in zip(names, entries, strict=True)),
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
