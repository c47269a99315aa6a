"""The job's directory: what it is called, who may use it, and what it says of earlier commits."""

import json
import os
import secrets
import shlex
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from stagewire.checkpoints import CheckpointError
from stagewire.checkpoints.errors import trying_to
from stagewire.checkpoints.manifest import FOLDER, MANIFEST
from stagewire.checkpoints.writing import LOCK, make_directory, try_lock, unlock
from stagewire.elastic.output.terminal import say
from stagewire.elastic.state.holder import Holding

VARIABLE = "STAGEWIRE_STATE"
_PARENT = "stagewire-state"
_COMMITTED = ".stagewire.committed"
_HELD = "lock"


def run_id() -> str:
    """Empty if the job has none, or has the one that all jobs without `--rdzv-id` share."""
    name = os.environ.get("TORCHELASTIC_RUN_ID", "").strip()
    return "" if name == "none" else name


def named_path(path: str | os.PathLike[str] | None) -> Path | None:
    """The directory, if it would be the same in a new start of this job."""
    if path is None:
        path = os.environ.get(VARIABLE, "").strip() or (run_id() and default_path(run_id()))
    return Path(path).expanduser().absolute() if path else None


def default_path(name: str) -> Path:
    return Path(_PARENT, quote(name, safe="").replace(".", "%2E", name.startswith("."))).absolute()


def announce(path: Path, is_given: bool, command: str) -> None:
    if is_given:
        say(f"state is kept in {path}; to resume from it, run the same command again")
        return
    setting = f"{VARIABLE}={shlex.quote(str(path))}"
    say(
        f"state is kept in {path}; to resume from it" + (":" if command else ", set:"),
        f"{setting} {command}".rstrip(),
    )


class Directory:
    """Only rank 0 changes it, except for the other ranks' files in a checkpoint's folder."""

    def __init__(self, path: Path, job: str, holding: Holding) -> None:
        self.path, self._job, self._holding = path, job, holding
        self._lock: IO[bytes] | None = None
        self._is_marked = False

    def claim(self, shared: bool) -> str:
        """Locks it. Returns a sign that ranks which see the same directory will find in it."""
        with trying_to("keep state in", self.path):
            make_directory(self.path)
            # An earlier generation's agent may have it, or a lost node that the server waits for.
            if not self._try_lock() and (user := self._user()).get("job") != self._job:
                who = f", process {user['pid']} on {user['host']}" if user else ""
                raise CheckpointError(
                    f"{self.path} is in use by another job or State{who}: choose another path, or "
                    "wait for that one to end"
                )
            sign = secrets.token_hex(8)
            user = {"job": self._job, "sign": sign, "host": socket.gethostname()}
            with (self.path / LOCK).open("r+") as file:
                file.write(json.dumps(user | {"pid": os.getpid()}).ljust(256))
                if shared:
                    file.flush()
                    os.fsync(file.fileno())
        return sign

    def check_sign(self, sign: str) -> None:
        if self._user().get("sign") != sign:
            raise CheckpointError(
                f"{self.path} is not the directory that rank 0 sees. Pass State a path= on a file "
                "system that all nodes share, or write_every=None to keep state in memory alone"
            )

    def keep_locked(self) -> None:
        """Takes the lock over, if whoever had it for this job has gone."""
        if self._lock is None:
            with suppress(OSError):
                self._try_lock()

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / MANIFEST).exists()

    @property
    def was_committed_to(self) -> bool:
        return (self.path / _COMMITTED).exists()

    def mark_committed(self) -> None:
        if not self._is_marked:
            with suppress(OSError):  # The checkpoint that follows reports the trouble.
                (self.path / _COMMITTED).write_text(f"{time.ctime()}\n")
                self._is_marked = True

    def remove(self) -> None:
        """Only what `State` put there, and the directory if that was all."""
        with trying_to("remove the state in", self.path):
            for name in _COMMITTED, MANIFEST:
                (self.path / name).unlink(missing_ok=True)
            for folder in self.path.iterdir():
                if FOLDER.fullmatch(folder.name):
                    shutil.rmtree(folder)
            (self.path / LOCK).unlink(missing_ok=True)
        self.release(for_good=True)
        with suppress(OSError):
            self.path.rmdir()
            if self.path.parent.name == _PARENT:
                self.path.parent.rmdir()

    def release(self, for_good: bool) -> None:
        """Otherwise the agent keeps the lock for the next generation."""
        if for_good:
            self._holding.drop([_HELD])
        if self._lock:
            if for_good or not self._holding.node:
                unlock(self._lock)  # The agent, or a forked child, may still have it open.
            self._lock.close()
            self._lock = None

    def _try_lock(self) -> bool:
        lock = (self.path / LOCK).open("ab")
        if not try_lock(lock):
            lock.close()
            return False
        self._lock = lock
        self._holding.keep(_HELD, lock.fileno())
        return True

    def _user(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path / LOCK).read_bytes()))
        return {}
