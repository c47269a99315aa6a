"""The one file that says what a checkpoint is. Replacing it is what commits a save."""

import json
import re
import zlib
from pathlib import Path
from typing import Any, TypedDict, cast

from stagewire.checkpoints.errors import CheckpointError, trying_to
from stagewire.checkpoints.tensor_file import Seal

MANIFEST = "stagewire.json"
VERSION = 1
FOLDER = re.compile(r"stagewire-[0-9a-f]{16}")
"""The name of one save's folder. Nothing else in a directory is ever swept away."""


class NewerFormatError(CheckpointError):
    """A later release wrote the checkpoint, in a format that this one does not know."""


class Item(TypedDict):
    """A model, an optimizer or any other named state. Readers skip the items they do not need."""

    kind: str
    about: dict[str, Any]
    entries: dict[str, Any]
    """Encoded values by name. Their tensors are in `files`."""
    files: dict[str, Seal]


class Manifest(TypedDict):
    version: int
    folder: str
    items: dict[str, Item]


def render_manifest(folder: str, items: dict[str, Item]) -> bytes:
    manifest = Manifest(version=VERSION, folder=folder, items=items)
    return json.dumps({**manifest, "checksum": _checksum(manifest)}).encode() + b"\n"


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    with trying_to("read", path):
        if not directory.is_dir():
            what = "is not a directory" if directory.exists() else "does not exist"
            raise CheckpointError(f"there is no checkpoint at {directory}: it {what}")
        if not path.exists():
            raise CheckpointError(f"there is no checkpoint in {directory}: {MANIFEST} is missing")
        text = path.read_bytes()
    try:
        manifest = json.loads(text)
        # A later format may be checked in another way, so the version comes first.
        if manifest["version"] > VERSION:
            raise NewerFormatError(
                f"{directory} is a checkpoint of format version {manifest['version']}, and this "
                f"Stagewire reads up to version {VERSION}: upgrade Stagewire"
            )
        intact = manifest.pop("checksum") == _checksum(manifest)
        names = [name for item in manifest["items"].values() for name in item["files"]]
        inside = FOLDER.fullmatch(manifest["folder"]) and not any("/" in name for name in names)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} is damaged: it is not a whole manifest") from None
    if not intact:
        raise CheckpointError(f"{path} is damaged: it does not match its checksum")
    if not inside:
        raise CheckpointError(f"{path} is damaged: it names files outside the checkpoint")
    return cast(Manifest, manifest)


def _checksum(manifest: Manifest) -> int:
    """Of the content, not the text, so that a change of line ends or indentation does no harm."""
    return zlib.crc32(json.dumps(manifest, separators=(",", ":"), sort_keys=True).encode())
