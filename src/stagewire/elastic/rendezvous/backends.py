"""Loads the one back end that a job uses. Each costs memory and import time."""

from collections.abc import Mapping
from importlib import import_module
from typing import Protocol, cast

from stagewire.elastic.rendezvous.settings import Settings
from stagewire.elastic.rendezvous.store import Post, Store
from stagewire.errors import SettingError

_MODULES = {"embedded": "embedded.client", "etcd": "etcd", "kubernetes": "kubernetes"}


class Backend(Protocol):
    """What each back end's module has."""

    def connect(self, settings: Settings, secret: bytes, post: Post) -> Store:
        """Does not wait for the server."""

    def survey(
        self, settings: Settings, secret: bytes, timeout: float
    ) -> Mapping[str, Mapping[str, bytes]]:
        """Values by run id and key: of `settings.run_id`, or of all jobs if that is empty."""


def load(name: str) -> Backend:
    try:
        return cast(Backend, import_module(f"{__package__}.{_MODULES[name]}"))
    except ModuleNotFoundError as error:
        extra = "" if name == "embedded" else f"[{name}]"
        raise SettingError(
            f"the {name} back end needs {error.name}; run `pip install 'stagewire{extra}'`"
        ) from None
