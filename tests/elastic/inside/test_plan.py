"""Which imports may be made ahead of a script."""

import sys

import pytest

from stagewire.elastic.inside.plan import Plan, Step

MODEL = """
from typing import TYPE_CHECKING
import pytest
SIZE = -2 * 8
if TYPE_CHECKING:
    import nowhere
class Net(dict):
    width: int = 3
    def run(self): pass
if __name__ == "__main__":
    Net()
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def make(files, module=None):
        for name, source in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(source.encode())
        before = set(sys.modules)
        steps = Plan(module or str(tmp_path / "main.py"), bool(module)).steps
        assert not {"app", "model"} & (set(sys.modules) - before)
        return [step.module if not step.names else step for step in steps]

    return make


@pytest.mark.parametrize(
    ("source", "steps"),
    [
        ('"""Doc."""\nimport os.path, msgpack as m\nx = 1\nimport csv', ["os.path", "msgpack"]),
        ("\ufeff#!python\r\nimport csv\r\nimport csv\r\n", ["csv"]),
        ("from stagewire import rpc, errors", [Step("stagewire", ("rpc", "errors"))]),
        ("import csv, no_such_module, json", ["csv"]),
        ("try:\n    import csv\nfinally:\n    pass\nimport json", []),
        ("import csv\nnot python at all", []),
        ("from . import sibling\nimport csv", []),
    ],
)
def test_the_plan_ends_at_the_first_other_statement(plan, source, steps):
    assert plan({"main.py": source}) == steps


def test_the_users_modules_are_read_for_their_imports(plan):
    steps = plan({"main.py": "from model import Net\nimport csv", "model.py": MODEL})
    assert steps == [Step("typing", ("TYPE_CHECKING",)), "pytest", "csv"]


@pytest.mark.parametrize("effect", ["setup()", "os.environ['A'] = 'b'", "class A:\n    setup()"])
def test_a_users_module_that_does_something_ends_the_plan(plan, effect):
    assert plan({"main.py": "import model, csv", "model.py": f"import os\n{effect}"}) == ["os"]


def test_a_package_is_followed_through_relative_and_circular_imports(plan):
    files = {
        "app/__init__.py": "import csv",
        "app/__main__.py": "from .bare.deeper import net\nimport json",
        "app/bare/deeper/net.py": "import app\nfrom . import net\nimport msgpack",
    }
    assert plan(files, module="app") == ["csv", "msgpack", "json"]
