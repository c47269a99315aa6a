"""Finds the secret that a job's processes prove to each other.

A call runs code, so whoever holds the secret can act as the job's user.
"""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from stagewire.errors import AuthenticationError

REMEDY = (
    "give every process the same STAGEWIRE_SECRET, or the same file in STAGEWIRE_SECRET_FILE; "
    "`python -c 'import secrets; print(secrets.token_hex())'` makes a good one"
)
_LONGEST = 1 << 16


def load_secret() -> bytes:
    """The secret from the environment, else from a per-user file that is made on first use."""
    if secret := os.environ.get("STAGEWIRE_SECRET", "").strip():
        return os.fsencode(secret)
    if named := os.environ.get("STAGEWIRE_SECRET_FILE", "").strip():
        return _read(Path(named).expanduser())
    # Containers often have a read-only home, or none; "~" then stays as it is.
    configs = os.environ.get("XDG_CONFIG_HOME", ""), os.path.expanduser("~/.config")
    if config := next(filter(os.path.isabs, configs), None):
        with suppress(OSError):
            return _own_secret(Path(config, "stagewire"))
    try:
        return _own_secret(_temporary_folder())
    except OSError as error:
        raise AuthenticationError(f"nowhere to keep a secret ({error}); {REMEDY}") from None


def _temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"stagewire-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # Anyone can make this name first, and whoever owns the folder chooses what is read from it.
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise AuthenticationError(f"{folder} is not yours alone; remove it, or {REMEDY}")
    return folder


def _own_secret(folder: Path) -> bytes:
    path = folder / "secret"
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A link appears whole or not at all, and of several first users only one makes it.
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
            print(secrets.token_hex(), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise AuthenticationError(
            f"the secret in {path} must be yours alone, with mode 0600; "
            "delete the file to get a new one"
        )
    return _read(path)


def _read(path: Path) -> bytes:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_LONGEST + 1)
    except OSError as error:
        raise AuthenticationError(f"cannot read the secret in {path}: {error.strerror}") from None
    if not text.strip() or len(text) > _LONGEST:
        raise AuthenticationError(f"the secret in {path} must be 1 to {_LONGEST} characters long")
    return os.fsencode(text.strip())
