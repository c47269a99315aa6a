"""Replaces a checkpoint so that, whenever the writers die, either the old or the new one is whole.

One process opens a `Draft`, any number call `write_part` on its folder, and the first commits.
Nothing refers to the folder until the manifest is renamed into place, and everything that needs
space on the disk is written and synced before that.
"""

import errno
import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Self
from urllib.parse import quote

from stagewire.checkpoints.errors import CheckpointError, some, trying_to
from stagewire.checkpoints.manifest import (
    FOLDER,
    MANIFEST,
    Item,
    NewerFormatError,
    read_manifest,
    render_manifest,
)
from stagewire.checkpoints.tensor_file import Array, write_tensors

logger = logging.getLogger(__name__)

LOCK = ".stagewire.lock"
_EXPORTS = "exports"


class Entry(NamedTuple):
    value: Any
    """As `values.encode` gives it."""
    arrays: dict[str, Array]
    """The tensors that the value refers to, unless another entry of the item brings them."""


@dataclass
class Part:
    """One writer's share of an item."""

    kind: str
    entries: dict[str, Entry]
    about: dict[str, Any] = field(default_factory=dict)


def write_part(folder: Path, item: str, writer: int, part: Part) -> Item:
    """Write the part's tensors, and return the record of it that `Draft.commit` needs."""
    arrays = {name: a for entry in part.entries.values() for name, a in entry.arrays.items()}
    file = f"{quote(item, safe='')}-{writer:05}.safetensors"
    return Item(
        kind=part.kind,
        about=part.about,
        entries={name: entry.value for name, entry in part.entries.items()},
        files={file: write_tensors(folder / file, arrays)} if arrays else {},
    )


def join_parts(records: Iterable[Mapping[str, Item]]) -> dict[str, Item]:
    """The whole items, from each writer's records."""
    items: dict[str, Item] = {}
    for record in records:
        for name, part in record.items():
            whole = Item(kind=part["kind"], about=part["about"], entries={}, files={})
            whole = items.setdefault(name, whole)
            if twice := whole["entries"].keys() & part["entries"].keys():
                raise CheckpointError(f"two writers saved {some(sorted(twice))} of {name}")
            whole["entries"] |= part["entries"]
            whole["files"] |= part["files"]
    return items


class Draft:
    """A save in the making. It holds the directory's lock, and vanishes unless it is committed."""

    def __init__(self, directory: Path, *, locked: bool = False) -> None:
        """`locked` says that the caller has the lock already."""
        self.directory = directory
        self.folder = directory / f"stagewire-{secrets.token_hex(8)}"
        with trying_to("save in", directory), ExitStack() as undo:
            make_directory(directory)
            if not locked:
                self._lock(undo)
            self._sweep_failed_saves()
            self.folder.mkdir()
            self._unlock = undo.pop_all()
        self._committing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._unlock:
            # The rename takes the manifest out of the folder, whatever interrupts it afterwards.
            if not self._committing or (self.folder / MANIFEST).exists():
                shutil.rmtree(self.folder, ignore_errors=True)

    def is_foreign(self, name: str) -> bool:
        """Whether the directory has a file of this name that no save put there as it is."""
        ours = any(name in self._published(folder) for folder in self._other_folders())
        return not ours and os.path.lexists(self.directory / name)

    def commit(self, items: dict[str, Item], exports: Mapping[str, bytes] | None = None) -> None:
        """Make this the checkpoint.

        `exports` are files for other programs to find at the top of the directory. They move
        there, in order, after the manifest and before the old folder goes, so they too always
        describe a whole save. The folder keeps a copy of each, to tell it from a user's file.
        """
        exports = exports or {}
        with trying_to("save in", self.directory):
            self._check_arrived(items)
            if exports:
                (self.folder / _EXPORTS).mkdir()
                for name, content in exports.items():
                    _write_file(self.folder / _EXPORTS / name, content)
                    _write_file(self.folder / name, content)
                _sync(self.folder / _EXPORTS)
            _write_file(self.folder / MANIFEST, render_manifest(self.folder.name, items))
            _sync(self.folder)
            _sync(self.directory)

            self._committing = True
            (self.folder / MANIFEST).replace(self.directory / MANIFEST)
            self._publish(exports)
            _sync(self.directory)
            for folder in self._other_folders():
                shutil.rmtree(folder, ignore_errors=True)  # The next save tries again.

    def _check_arrived(self, items: dict[str, Item]) -> None:
        for item in items.values():
            for name, seal in item["files"].items():
                path = self.folder / name
                if not path.exists() or path.stat().st_size != seal["size"]:
                    raise CheckpointError(f"{path} was written, but is not whole as seen from here")

    def _publish(self, exports: Mapping[str, bytes]) -> None:
        earlier = {name for folder in self._other_folders() for name in self._published(folder)}
        for name in earlier - exports.keys():
            (self.directory / name).unlink()
        for name, content in exports.items():
            target = self.directory / name
            if name in earlier or not os.path.lexists(target):
                (self.folder / name).replace(target)
                continue
            (self.folder / name).unlink()
            if not target.is_file() or target.read_bytes() != content:
                ours = self.folder / _EXPORTS / name
                logger.warning("%s is your own file, and was kept; the model's is %s", target, ours)

    def _published(self, folder: Path) -> list[str]:
        return [
            copy.name
            for copy in (folder / _EXPORTS).glob("*")
            if (top := self.directory / copy.name).is_file()
            and top.stat().st_size == copy.stat().st_size
            and top.read_bytes() == copy.read_bytes()
        ]

    def _other_folders(self) -> list[Path]:
        folders = (path for path in self.directory.iterdir() if FOLDER.fullmatch(path.name))
        return [folder for folder in folders if folder != self.folder]

    def _sweep_failed_saves(self) -> None:
        """Their space may be what this save needs."""
        current = None
        if (self.directory / MANIFEST).exists():
            try:
                current = read_manifest(self.directory)["folder"]
            except NewerFormatError:
                raise
            except CheckpointError:
                return  # Any folder may be the one worth rescuing, until this save is whole.
        for folder in self._other_folders():
            if folder.name != current and not self._published(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def _lock(self, undo: ExitStack) -> None:
        lock = undo.enter_context((self.directory / LOCK).open("ab"))
        if not try_lock(lock):
            raise CheckpointError(f"another job is saving in {self.directory}")
        undo.callback(unlock, lock)  # A forked child may share the file.


def try_lock(lock: IO[bytes]) -> bool:
    """False if someone else has it."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Cluster file systems are often mounted without locks, and must still take saves.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True


def unlock(lock: IO[bytes]) -> None:
    with suppress(OSError):  # There are no locks here.
        fcntl.flock(lock, fcntl.LOCK_UN)


def make_directory(path: Path) -> None:
    if path.is_dir():
        return
    if path.exists():
        raise CheckpointError(f"{path} is a file, and a checkpoint is a directory")
    make_directory(path.parent)
    path.mkdir(exist_ok=True)
    _sync(path.parent)


def _write_file(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise
    finally:
        os.close(descriptor)
