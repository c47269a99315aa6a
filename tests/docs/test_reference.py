"""Every public name, flag and command is in the manual, and the manual's links lead somewhere."""

import inspect
import re
from importlib import import_module

import pytest
from torch import nn

from stagewire.launcher.cli import _COMMANDS
from tests.docs.pages import PAGES, anchor, code_in, tokens

REFERENCE = {
    "rpc": "rpc.md",
    "errors": "rpc.md",
    "rpc.autograd": "remote-training.md",
    "rpc.optim": "remote-training.md",
    "remote_module": "remote-training.md",
    "pipeline": "pipeline.md pipe.md losses.md schedules.md checkpoints.md",
    "pipeline.skip": "pipe.md",
    "elastic": "launcher.md workers.md surviving.md",
    "elastic.data": "launcher.md surviving.md",
    "transport": "pipeline.md",
    "checkpoints": "checkpoints.md",
}
# Members with no underscore, since another of Stagewire's own modules uses them.
INTERNAL = {
    "Checkpoint": "item tensor",
    "Future": "block complete",
    "Namespace": "id",
    "Pipeline": "held_share resume_at",
    "Streams": "send recv confirm use_device channel gpu_channel address",
    "TensorPipeRpcBackendOptions": "check maps_by_ordinal",
}
# The manual names these only to say that they may change.
UNSTABLE = {"Array", "Draft", "Entry", "Part", "write_part"}
FLAGS = {
    "run_flags": "launcher.md migrating.md",
    "status": "launcher.md",
    "doctor": "launcher.md",
    "rendezvous": "rendezvous.md",
    "kubernetes": "kubernetes.md",
}


def words_in(pages, pattern=r"\w+"):
    return {word for page in pages.split() for word in re.findall(pattern, code_in(page))}


def members_of(value):
    """A class's own, without those that it has for being a module; or a function's arguments."""
    if inspect.isfunction(value):
        return set(inspect.signature(value).parameters)
    if not inspect.isclass(value):
        return set()
    ours = [base for base in value.__mro__ if base.__module__.startswith("stagewire")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return names - set(dir(nn.Module)) if issubclass(value, nn.Module) else names


@pytest.mark.parametrize("package", REFERENCE)
def test_public_names(package):
    module = import_module(f"stagewire.{package}")
    assert module.__name__ in code_in("installing.md").split()
    classes = [name for name, _ in inspect.getmembers(module, inspect.isclass)]
    words, missing = words_in(REFERENCE[package]), []
    for name in getattr(module, "__all__", classes):
        members = set() if name in UNSTABLE else members_of(getattr(module, name))
        members -= set(INTERNAL.get(name, "").split())
        missing += [name] * (name not in words)
        missing += [f"{name}.{member}" for member in members - words if member[0] != "_"]
    assert missing == []


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    flags = {f"--{flag.name}" for flag in import_module(f"stagewire.launcher.{command}").FLAGS}
    assert flags - words_in(FLAGS[command], r"--[\w-]+") == set()


def test_commands():
    assert set(_COMMANDS) - words_in(" ".join(FLAGS.values()), r"stagewire (\w+)") == set()


def test_links():
    def anchors(page):
        parsed = tokens(page)
        heads = [i for i, token in enumerate(parsed) if token.type == "heading_open"]
        return {"", *(anchor(parsed[i + 1].content) for i in heads)}

    known, broken = {page: anchors(page) for page in PAGES}, []
    for page, path in PAGES.items():
        for token in (child for parent in tokens(page) for child in parent.children or ()):
            link = token.attrs.get("href") or token.attrs.get("src")
            if link and "://" not in link:
                file, _, place = link.partition("#")
                target = path.parent / (file or page)
                if not target.exists() or place not in known.get(target.name, {place}):
                    broken.append(f"{page}: {link}")
    assert broken == []
