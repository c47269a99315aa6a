"""The example, run as a newcomer runs it."""

import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_gpt.py")
VERSE = "the [bold]owl[/bold] :cat: é\x1b[2J\nwent to sea\n" * 20


@pytest.fixture(autouse=True)
def leaves_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    assert os.listdir() == []


def run(*arguments, processes=None, **environment):
    launcher = ["-m", "stagewire", "run", "--nproc-per-node", str(processes)] if processes else []
    result = subprocess.run(
        [sys.executable, *launcher, EXAMPLE, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+) +[\d,]+ tokens/s", output)]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLE)


def test_two_stages_learn_the_default_text_and_carry_on_when_the_reader_kills_one():
    launcher = [sys.executable, "-m", "stagewire", "run", "--nproc-per-node=2", "--max-restarts=3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*launcher, EXAMPLE, "--steps", "75"], **pipes) as job:
        before = ""
        while "step 50/" not in before:
            line = job.stdout.readline()
            assert line, before
            before += line
        os.kill(int(re.search(r"kill -9 (\d+)", before)[1]), signal.SIGKILL)
        output = job.stdout.read()
    assert job.returncode == 0, output
    assert before.count("2-stage pipeline") == 1
    first, last = losses(before)
    assert last < first - 1.5
    assert int(re.search(r"resumed from commit (\d+), in memory", output)[1]) >= 49


def test_plain_python_and_three_stages_agree_and_print_the_sample_literally(tmp_path):
    path = tmp_path / "verse.txt"
    path.write_text(VERSE, encoding="utf-8")
    alone = run("--text", path, "--steps", 10, PYTHONIOENCODING="ascii")
    split = run("--text", path, "--steps", 10, processes=3)
    assert len(losses(alone)) == 2
    assert losses(split) == pytest.approx(losses(alone), abs=0.01)
    for output in (alone, split):
        assert "the [bold]ow" in output
        assert "\x1b" not in output


@pytest.mark.parametrize(
    "data", [VERSE.replace("\n", "\r\n").encode(), VERSE.encode("utf-8-sig")], ids=["CRLF", "BOM"]
)
def test_line_endings_and_byte_order_marks_change_nothing(example, tmp_path, data):
    path = tmp_path / "verse.txt"
    path.write_bytes(data)
    assert example["text_file"](str(path)) == VERSE


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"brief", "has only 5 characters"),
        (b"\xff" * 100, "is not UTF-8"),
    ],
)
def test_unusable_text_is_explained(example, tmp_path, monkeypatch, capsys, data, message):
    path = tmp_path / "text.txt"
    if data is not None:
        path.write_bytes(data)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--text", str(path)])
    with pytest.raises(SystemExit, match="2"):
        example["main"]()
    error = capsys.readouterr().err
    assert str(path) in error
    assert message in error
