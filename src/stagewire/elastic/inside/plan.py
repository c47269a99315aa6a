"""Reading from a script's source which libraries may be imported ahead of it.

They are those that it imports before it does anything else, since anything else might set a
variable or a path that an import depends on. The user's own modules are never imported ahead,
because they may be edited, but they are read in the same way for the libraries that they import.
"""

import ast
import os
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from typing import NamedTuple

_STAGEWIRE = os.path.abspath(os.path.join(__file__, "../../.."))
_CONSTANT = (ast.Constant, ast.Name, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.expr_context)
_ARITHMETIC = (ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator)
_PATH_EDIT = rb"sys\.path\b(?!\.append|\.extend)|\bfrom sys import .*\bpath\b"


class Step(NamedTuple):
    """`import module`, or `from module import names`."""

    module: str
    names: tuple[str, ...] = ()


class Files:
    """Tells whether any of some files or directories has changed since it was added."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._stamps = {path: self._stamp(path) for path in paths}

    def add(self, path: str) -> None:
        self._stamps[path] = self._stamp(path)

    def changed(self) -> bool:
        return any(self._stamp(path) != stamp for path, stamp in self._stamps.items())

    @staticmethod
    def _stamp(path: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns


def library_directories() -> tuple[str, ...]:
    """Where installed code lies, each with a final slash. An editable install lies elsewhere."""
    standard = [sysconfig.get_path("stdlib"), os.path.dirname(os.__file__)]
    added = [p for p in sys.path if os.path.basename(p) in ("site-packages", "dist-packages")]
    directories = {*standard, *added, *site.getsitepackages()}
    return tuple(os.path.join(directory, "") for directory in sorted(directories))


class _End(Exception):
    """The script does something here that later imports might depend on."""


class Plan:
    """For a process whose `sys.path` is as the script will find it."""

    def __init__(self, target: str, is_module: bool) -> None:
        self.steps: list[Step] = []
        #: The sources that the plan was read from.
        self.files = Files()
        #: What in them looks like the name of an environment variable.
        self.variables: set[str] = set()
        #: What in them follows "elastic.", a package that loads each name at its first use.
        self.elastic_names: set[str] = set()
        #: Whether they may put a directory ahead of the libraries on `sys.path`.
        self.edits_path = False
        #: The module that runs as `__main__`, if the target is one.
        self.main: ModuleSpec | None = None
        self._libraries = (*library_directories(), os.path.join(_STAGEWIRE, ""))
        self._entered: set[str] = set()
        try:
            # Python would import this between the hook and the script.
            if site.ENABLE_USER_SITE and _find("usercustomize"):
                self._import("usercustomize")
            if is_module:
                self._run_module(target)
            else:
                self._read(target, "", main=True)
        except (_End, OSError, SyntaxError, ValueError, ImportError, RecursionError, MemoryError):
            pass  # If the script is at fault, Python will say so when it runs.

    @property
    def worthwhile(self) -> bool:
        return any(s.module.partition(".")[0] not in sys.stdlib_module_names for s in self.steps)

    def _run_module(self, name: str) -> None:
        spec = _find(name)
        if spec and spec.submodule_search_locations is not None:
            name = f"{name}.__main__"
            spec = _find(name)
        if not spec or not spec.origin:
            raise _End
        self.main = spec
        if package := name.rpartition(".")[0]:
            self._import(package)
        self._read(spec.origin, package, main=True)

    def _read(self, path: str, package: str, main: bool = False) -> None:
        if not os.path.isfile(path):  # Reading a pipe would take the script from the workers.
            raise _End
        self.files.add(path)
        with open(path, "rb") as file:
            source = file.read()
        self.variables.update(n.decode() for n in re.findall(rb"\b[A-Z]+_[A-Z0-9_]+", source))
        self.elastic_names.update(n.decode() for n in re.findall(rb"\belastic\.(\w+)", source))
        self.edits_path |= bool(re.search(_PATH_EDIT, source))
        with warnings.catch_warnings(action="ignore"):  # Each worker will give them.
            statements = ast.parse(source).body
        for statement in statements:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self._import(alias.name)
            elif isinstance(statement, ast.ImportFrom):
                module = resolve_name("." * statement.level + (statement.module or ""), package)
                self._import(module, tuple(alias.name for alias in statement.names))
            elif not _is_inert(statement, main):
                raise _End

    def _import(self, module: str, names: tuple[str, ...] = ()) -> None:
        top = _find(module.partition(".")[0])
        if top is None:
            raise _End
        places = [top.origin] if top.origin else top.submodule_search_locations or ()
        if all(p in ("built-in", "frozen") or p.startswith(self._libraries) for p in places):
            if Step(module, names) not in self.steps:
                self.steps.append(Step(module, names))
            return
        for name in _lineage(module):
            self._enter(name, _find(name))
        for name in names:
            if spec := _find(f"{module}.{name}"):
                self._enter(spec.name, spec)

    def _enter(self, name: str, spec: ModuleSpec | None) -> None:
        if spec is None:
            raise _End
        if spec.origin and name not in self._entered:
            self._entered.add(name)
            if not spec.origin.endswith(".py"):
                raise _End
            is_package = spec.submodule_search_locations is not None
            self._read(spec.origin, name if is_package else name.rpartition(".")[0])


def _lineage(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[: count + 1]) for count in range(len(parts)))


def _find(module: str) -> ModuleSpec | None:
    """Like `find_spec`, which would import the packages above `module`."""
    top, *lower = module.split(".")
    spec = find_spec(top)
    for part in lower:
        if spec is None or spec.submodule_search_locations is None:
            return None
        directories = list(spec.submodule_search_locations)
        # By its last part alone, since a namespace package would look for its parent's module.
        if spec := PathFinder.find_spec(part, directories):
            spec.name = module
            if spec.origin is None:
                spec.submodule_search_locations = [os.path.join(d, part) for d in directories]
    return spec


def _is_inert(statement: ast.stmt, main: bool) -> bool:
    """Whether the statement only gives things names, and so leaves later imports as they were."""
    match statement:
        case ast.Expr(ast.Constant()) | ast.Pass():
            return True
        case _ if main:
            return False
        case ast.Assign(targets, value):
            parts = (part for root in (*targets, value) for part in ast.walk(root))
            return all(isinstance(part, _CONSTANT + _ARITHMETIC) for part in parts)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return True
        case ast.ClassDef(body=body):
            return all(isinstance(s, ast.AnnAssign) or _is_inert(s, main) for s in body)
        case ast.If(test, orelse=[]):
            never = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")
            return ast.unparse(test) in never
    return False
