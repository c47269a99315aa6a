"""Looking at a job from outside, without taking part in it."""

from collections.abc import Mapping

from stagewire.elastic.rendezvous import backends
from stagewire.elastic.rendezvous.codec import Codec
from stagewire.elastic.rendezvous.events import RendezvousError, Status
from stagewire.elastic.rendezvous.records import BOARD, Board, Entry, Fate, Phase, Record
from stagewire.elastic.rendezvous.settings import Settings
from stagewire.errors import AuthenticationError
from stagewire.secret import REMEDY, load_secret


def read_status(settings: Settings, timeout: float = 10.0) -> list[Status]:
    """The job `settings.run_id`, or every job at the back end if that is empty. Joins nothing.

    Raises `RendezvousError` if the back end does not answer, or `AuthenticationError`.
    """
    if settings.backend == "local":
        raise RendezvousError("a job with no --rdzv-endpoint cannot be seen from outside")
    secret = load_secret()
    jobs = backends.load(settings.backend).survey(settings, secret, timeout)
    found = []
    for run_id, values in sorted(jobs.items()):
        codec = Codec(secret, run_id)
        records = {key: codec.open(key, value) for key, value in values.items()}
        if isinstance(board := records.get(BOARD), Board):
            found.append(describe(run_id, board, records))
        elif board and settings.run_id:
            raise AuthenticationError(f"job {run_id!r} has a different secret; {REMEDY}")
    return found


def describe(run_id: str, board: Board, records: Mapping[str, Record]) -> Status:
    reasons = {Phase.GATHERING: board.remark, Phase.RUNNING: ""}
    return Status(
        run_id=run_id,
        phase=board.phase.value,
        reason=reasons.get(board.phase, board.reason),
        generation=board.tally.generation,
        min_nodes=board.terms.min_nodes,
        max_nodes=board.terms.max_nodes,
        restarts=board.tally.restarts,
        max_restarts=board.terms.max_restarts,
        resizes=board.tally.resizes,
        members=board.members,
        finished=tuple(rank for rank, s in enumerate(board.seats) if s.fate is Fate.FINISHED),
        waiting=tuple(
            record.member
            for name, record in records.items()
            if isinstance(record, Entry) and name not in board.ranks and not record.leaving
        ),
        failures=tuple(board.reports.values()),
    )
