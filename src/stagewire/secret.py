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
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    try:
        return _own_secret(Path(config, "stagewire"))
    except OSError:
        # Containers often have a read-only home, or none.
        return _own_secret(Path(tempfile.gettempdir(), f"stagewire-{os.getuid()}"))


def _own_secret(folder: Path) -> bytes:
    path = folder / "secret"
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A link appears whole or not at all, and of several first users only one makes it.
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
            print(secrets.token_hex(), file=draft, flush=True)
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
