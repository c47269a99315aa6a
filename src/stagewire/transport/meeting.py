"""How the workers find rank 0. All that they learn afterwards, they learn from rank 0 itself.

An address that is posted for others may be left over from an earlier run. That does no harm:
dialling it fails, and the dialler reads again.
"""

import errno
import fcntl
import hmac
import json
import os
import socket
import time
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

from stagewire.addresses import is_loopback, join_host_port
from stagewire.errors import AuthenticationError, JoinError
from stagewire.secret import REMEDY
from stagewire.transport.handshake import Connection, Credentials, TorchStoreFoundError, knock
from stagewire.transport.plan import Plan
from stagewire.transport.sockets import Listener, connect, dial


class Meeting(Protocol):
    local: bool  # all workers are on this machine; known once `host` or `find` has returned

    def host(self, deadline: float) -> Listener:
        """For rank 0."""

    def withdraw(self) -> None:
        """For rank 0, once it admits no more workers."""

    def find(self, deadline: float) -> Connection:
        """One attempt to reach rank 0. After an `OSError`, another may succeed."""


def meeting_for(plan: Plan, credentials: Credentials) -> Meeting:
    if isinstance(plan.place, str):
        # The path itself is left to torch's FileStore, which init_process_group may open there.
        return _FileMeeting(Path(f"{plan.place}.stagewire"), plan, credentials)
    return _PortMeeting(*plan.place, credentials)


def _sign(record: dict[str, Any], credentials: Credentials) -> str:
    text = json.dumps([credentials.job, record])
    return f"{credentials.sign(b'post', text.encode()).hex()} {text}"


def _verify(line: str, credentials: Credentials) -> dict[str, Any] | None:
    """The record in `line`, or None if it is not for this job."""
    signature, _, text = line.partition(" ")
    if not text.startswith(json.dumps([credentials.job])[:-1]):
        return None
    expected = credentials.sign(b"post", text.encode()).hex()
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise AuthenticationError(f"another worker of this job holds a different secret; {REMEDY}")
    record: dict[str, Any] = json.loads(text)[1]
    return record


class _PortMeeting:
    """Rank 0 listens on the port itself, unless torch's store does; then it posts its own there.

    It lets go of the port before any worker goes on, so `init_process_group` can have it next.
    """

    def __init__(self, host: str, port: int, credentials: Credentials) -> None:
        self._host, self._port, self._credentials = host, port, credentials
        self._key = f"stagewire/{credentials.job}"
        self._store: Any = None
        self.local = is_loopback(host)

    def host(self, deadline: float) -> Listener:
        interface = self._host if self.local else None
        try:
            return Listener(interface, self._port, self._credentials)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        if not self._torch_holds_port():
            raise JoinError(
                f"rank 0 cannot listen on {join_host_port(self._host, self._port)}: another "
                "program, or another job, is using that port"
            )
        self._store = self._open_store()
        listener = Listener(interface, 0, self._credentials)
        self._store.set(self._key, _sign({"port": listener.port}, self._credentials))
        return listener

    def withdraw(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            with suppress(RuntimeError):  # the store has gone, and the key with it
                store.delete_key(self._key)

    def find(self, deadline: float) -> Connection:
        if self._store is None:
            try:
                return dial(self._host, self._port, self._credentials, deadline)
            except TorchStoreFoundError:
                pass
        try:
            store = self._store = self._store or self._open_store()
            line = store.get(self._key).decode() if store.check([self._key]) else ""
        except RuntimeError as error:
            self._store = None
            raise ConnectionError(f"torch's store failed: {error}") from None
        if not (record := _verify(line, self._credentials)):
            where = join_host_port(self._host, self._port)
            raise ConnectionError(f"rank 0 has not posted its address in torch's store at {where}")
        connection = dial(self._host, record["port"], self._credentials, deadline)
        self._store = None
        return connection

    def _torch_holds_port(self) -> bool:
        try:
            with closing(connect(self._host, self._port, time.monotonic() + 5)) as connection:
                knock(connection)
        except (OSError, JoinError) as error:
            return isinstance(error, TorchStoreFoundError)
        return False

    def _open_store(self) -> Any:
        try:
            from torch.distributed import TCPStore  # type: ignore[attr-defined]
        except ImportError:
            raise JoinError(
                f"torch's store holds {join_host_port(self._host, self._port)}, and this process "
                "has no torch to ask it with; give Stagewire a port of its own"
            ) from None
        return TCPStore(self._host, self._port, timeout=timedelta(seconds=10))


class _FileMeeting:
    """Every rank appends a line that says where it runs, and rank 0 then appends its address.

    A path does not tell whether a job spans machines, and rank 0 must know before it listens.
    """

    def __init__(self, path: Path, plan: Plan, credentials: Credentials) -> None:
        self._path, self._plan, self._credentials = path, plan, credentials
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._here = {"rank": plan.rank, "network": f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"}
        self.local = False

    def host(self, deadline: float) -> Listener:
        size = self._plan.world_size
        while size is not None:
            networks = {r["rank"]: r["network"] for r in (*self._read(), self._here) if "rank" in r}
            if not (missing := set(range(size)) - set(networks)):
                self.local = len(set(networks.values())) == 1
                break
            if time.monotonic() > deadline:
                raise JoinError(f"timed out waiting for ranks {sorted(missing)} at {self._path}")
            time.sleep(0.01)
        listener = Listener("127.0.0.1" if self.local else None, 0, self._credentials)
        host = self._plan.advertise or socket.gethostname()
        network = self._here["network"]
        self._append({"host": host, "port": listener.port, "on": network, "local": self.local})
        return listener

    def withdraw(self) -> None:
        self._path.unlink(missing_ok=True)

    def find(self, deadline: float) -> Connection:
        records = self._read()
        if self._here not in records:
            self._append(self._here)
        if not (posts := [record for record in records if "port" in record]):
            raise ConnectionError(f"rank 0 has not posted its address in {self._path}")
        post = posts[-1]
        self.local = post["local"]
        host = "127.0.0.1" if post["on"] == self._here["network"] else post["host"]
        return dial(host, post["port"], self._credentials, deadline)

    def _read(self) -> list[dict[str, Any]]:
        try:
            with self._path.open(errors="replace") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                lines = file.read().splitlines()
        except FileNotFoundError:
            return []
        try:
            return [record for line in lines if (record := _verify(line, self._credentials))]
        except AuthenticationError as error:
            advice = f"If {self._path} is left over from an earlier run, delete it"
            raise AuthenticationError(f"{error}. {advice}") from None

    def _append(self, record: dict[str, Any]) -> None:
        try:
            with self._path.open("a") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(f"\n{_sign(record, self._credentials)}\n")
        except OSError as error:
            raise JoinError(f"cannot write to {self._path}: {error.strerror}") from None
