"""Works out the order in which a model calls its layers, with no input to run it on.

The order of definition will not do: many a model defines its final norm before its blocks. So this
reads the source of each opened module's `forward`, for the order in which it names its children.
The answer is a guess. A wrong one is caught when the model runs, and `survey` has the real order.
"""

import ast
import builtins
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from stagewire.pipeline.layout.layers import ModuleTree, Use, is_row, named_children
from stagewire.pipeline.tensors.metadata import PROPERTIES


class _Mention(NamedTuple):
    path: tuple[str, ...]
    """The attributes that follow `self`."""
    is_run: bool
    """Whether it is called, looped over or handed to a function, and not merely looked at."""
    backwards: bool = False


_Mentions = list["_Mention | _Mentions"]
"""In the order of evaluation. An inner list is a loop."""


def read_order(module_tree: ModuleTree) -> list[Use]:
    """Every layer at least once, in the order in which the model seems to use them."""
    return _Reader(module_tree).uses_in(module_tree.model, "", "forward")


def fill_in(uses: list[Use], everything: list[Use]) -> list[Use]:
    """Add the layers of `everything` that `uses` lacks, each after the one it follows there."""
    present = {use.layer for use in uses}
    followers: dict[nn.Module | None, list[Use]] = {}
    leader = None
    for use in everything:
        if use.layer is not None and use.layer in present:
            leader = use.layer
        elif use.layer is not None:
            followers.setdefault(leader, []).append(use)
    merged = followers.pop(None, [])
    for use in uses:
        merged += [use, *followers.pop(use.layer, [])]
    return merged


class _Reader:
    def __init__(self, module_tree: ModuleTree) -> None:
        self._module_tree = module_tree
        self._known: dict[tuple[str, str], list[Use]] = {}

    def uses_in(self, module: nn.Module, name: str, method: str) -> list[Use]:
        if (name, method) not in self._known:
            self._known[name, method] = []  # A method may call itself.
            function = inspect.unwrap(getattr(type(module), method))
            uses = self._follow(module, name, [] if is_row(module) else _read(function), set())
            if method == "forward":
                children = [self._child(module, name, key) for key, _ in named_children(module)]
                uses = fill_in(uses, [use for child in children for use in child])
            self._known[name, method] = uses
        return self._known[name, method]

    def _child(self, parent: nn.Module, name: str, key: str) -> list[Use]:
        child, path = parent._modules[key], f"{name}.{key}".lstrip(".")
        assert child is not None
        if child in self._module_tree.opened:
            return self.uses_in(child, path, "forward")
        if self._module_tree.is_layer(child, parent):
            return [Use(path, child, is_block=is_row(parent))]
        return []

    def _follow(
        self, module: nn.Module, name: str, mentions: _Mentions, seen: set[str]
    ) -> list[Use]:
        """A module that is named again is most likely in the other arm of an `if`."""
        uses: list[Use] = []
        for mention in mentions:
            if isinstance(mention, list):
                uses += self._unroll(module, name, mention, seen)
                continue
            found = [use for turn in self._resolve(module, name, mention) for use in turn]
            if len(found) == 1 and not found[0].is_block:
                since = max((i for i, use in enumerate(uses) if use.is_block), default=0)
                uses += [] if found[0].name in (use.name for use in uses[since:]) else found
            else:
                uses += [use for use in found if use.name not in seen]
            seen.update(use.name for use in found)
        return uses

    def _unroll(self, module: nn.Module, name: str, loop: _Mentions, seen: set[str]) -> list[Use]:
        """Lists that one loop names take turns, and any other layer in it is used on every turn."""
        columns = []
        for mention in _flatten(loop):
            turns = self._resolve(module, name, mention)
            names = {use.name for turn in turns for use in turn}
            if names - seen:
                columns.append(turns)
                seen |= names
        uses = []
        for number in range(max(map(len, columns), default=0)):
            turn = [
                use
                for turns in columns
                if number < len(turns) or len(turns) == 1
                for use in turns[number % len(turns)]
            ]
            if len(columns) > 1:
                turn = [replace(u, is_block=True, is_tangled=i > 0) for i, u in enumerate(turn)]
            uses += turn
        return uses

    def _resolve(self, module: nn.Module, name: str, mention: _Mention) -> list[list[Use]]:
        """What a mention uses: for a list of modules, element by element."""
        path = list(mention.path)
        if mention.is_run and len(path) == 1 and (found := _gotten(module, path[0])):
            path = found
        while path and module._modules.get(path[0]) in self._module_tree.opened:
            key = path.pop(0)
            module, name = module.get_submodule(key), f"{name}.{key}".lstrip(".")
        if path and module._modules.get(path[0]) is not None:
            return [self._inside_layer(module, name, path, mention.is_run)]
        if not mention.is_run:
            return []
        if is_row(module):
            turns = [self._child(module, name, key) for key, _ in named_children(module)]
            return turns[::-1] if mention.backwards else turns
        method = path[0] if path else "forward"
        if isinstance(getattr(type(module), method, None), FunctionType):
            return [self.uses_in(module, name, method)]
        return []

    def _inside_layer(
        self, parent: nn.Module, name: str, path: list[str], is_run: bool
    ) -> list[Use]:
        uses = self._child(parent, name, path[0])
        is_method = len(path) == 2 and _runs_weights(type(parent._modules[path[0]]), path[1])
        if len(path) == 1 or is_method or not uses:
            return uses if is_run else []
        module = parent
        for depth, key in enumerate(path, start=1):
            weight = module._parameters.get(key, module._buffers.get(key))
            if weight is not None and not PROPERTIES.intersection(path[depth : depth + 1]):
                full_name = ".".join([name, *path[:depth]]).lstrip(".")
                return [Use(full_name, weight=weight, is_tangled=True)]
            if (child := module._modules.get(key)) is None:
                break
            module = child
        return []


def _gotten(module: nn.Module, method: str) -> list[str]:
    """The path of the submodule that a getter such as `get_input_embeddings()` returns."""
    if method.startswith("get_") and not hasattr(nn.Module, method):
        with suppress(Exception):  # It may need arguments, or not apply to this model.
            gotten = getattr(module, method)()
            path: str = next(name for name, part in module.named_modules() if part is gotten)
            return path.split(".")
    return []


def _runs_weights(kind: type, method: str) -> bool:
    """Whether a layer's method, such as `encode`, is another way to call it."""
    function = getattr(kind, method, None)
    if method != "forward" and hasattr(nn.Module, method):
        return False
    return isinstance(function, FunctionType) and (
        method == "forward" or any(m.is_run for m in _flatten(_read(inspect.unwrap(function))))
    )


def _flatten(mentions: _Mentions) -> Iterator[_Mention]:
    for mention in mentions:
        yield from _flatten(mention) if isinstance(mention, list) else [mention]


@functools.cache
def _read(function: Any) -> _Mentions:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # Typed at a prompt, or not Python.
        return []
    # Dedenting would fail on a string with a line at the margin.
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    return _Source(tree, function.__code__.co_varnames[0]).mentions(tree)


class _Source:
    """One function. `this` is its name for `self`."""

    def __init__(self, tree: ast.AST, this: str) -> None:
        self._this = this
        calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
        self._called = {function.id for function in calls if isinstance(function, ast.Name)}

    def mentions(self, *nodes: ast.AST, is_run: bool = False) -> _Mentions:
        return [mention for node in nodes for mention in self._mentions(node, is_run)]

    def _mentions(self, node: ast.AST, is_run: bool) -> _Mentions:
        within, this = self.mentions, self._this
        if path := _path(node, this):
            return [_Mention(path, is_run)]
        match node:
            case ast.Call(ast.Name("reversed"), [operand]) if path := _path(operand, this):
                return [_Mention(path, is_run, backwards=True)]
            case ast.Call(ast.Name(function), args) if hasattr(builtins, function):
                return within(*args, is_run=is_run and function in ("enumerate", "list", "zip"))
            case ast.Call(ast.Attribute(attr=name) as getter, [], []) if name.startswith("get_"):
                return within(getter, is_run=is_run)
            case ast.Call(function, args, keywords):
                # A module that is handed over runs only once the other arguments have been made.
                operands = [*args, *[keyword.value for keyword in keywords]]
                operands.sort(key=lambda operand: bool(_path(operand, this)))
                return within(*operands, function, is_run=True)
            case ast.Assign([ast.Name(variable)], value):
                return within(value, is_run=variable in self._called)
            case ast.For(_, ast.Call(ast.Name("reversed"), [ast.Call(ast.Name("range"))]), body):
                return [[m._replace(backwards=True) for m in _flatten(within(*body))]]
            case ast.For(target, iterable, body):
                return [within(iterable, is_run=_runs(target, node)) + within(*body)]
            case ast.While(_, body):
                return [within(*body)]
            case ast.comprehension(_, iterable):
                return within(iterable, is_run=True)
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return []
            case ast.FunctionDef(body=body):
                # A branch that returns early is a short cut, and the rest shows the full order.
                return within(
                    *sorted(body, key=lambda line: line is not body[-1] and _returns(line))
                )
        return within(*ast.iter_child_nodes(node))


def _returns(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If):
        return False
    return any(isinstance(node, ast.Return) for node in ast.walk(statement))


def _runs(variables: ast.AST, loop: ast.AST) -> bool:
    """Whether a loop calls what it goes over, or hands it on. It may only be configuring it."""
    names = {name.id for name in ast.walk(variables) if isinstance(name, ast.Name)}
    calls = (call for call in ast.walk(loop) if isinstance(call, ast.Call))
    parts = (part for call in calls for part in (call.func, *call.args))
    return any(isinstance(part, ast.Name) and part.id in names for part in parts)


def _path(node: ast.AST, this: str) -> tuple[str, ...]:
    """For `self.a.b[i].c`, `("a", "b")`: an index could be anything, so it means all of `b`."""
    path: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            path.append(node.attr)
        elif isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            path.append(node.slice.value)
        else:
            path.clear()
        node = node.value
    return tuple(reversed(path)) if isinstance(node, ast.Name) and node.id == this else ()
