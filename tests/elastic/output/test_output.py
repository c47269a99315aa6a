"""Redirects, tee and filters, and what they do with awkward output and awkward consoles."""

import os
import random
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from stagewire.elastic.messages import Exited, KillWorker, Notice, Replace
from stagewire.elastic.options import Output, Program, Streams, parse_filters, parse_streams
from stagewire.elastic.output.screen import LONGEST_LINE, Screen, Source
from tests.elastic.keeping import Keeping
from tests.elastic.keeping import keeping as keeping

BOTH = Streams(3)
SHORT = "${rank}|"


def log(keeping, name):
    return (keeping.directory / "logs" / name).read_text()


def test_torchruns_syntax_is_read():
    streams = parse_streams("0:1, 02:3\n")
    assert [streams.of(rank) for rank in range(3)] == [1, 0, 3]
    assert (parse_streams("2").of(7), bool(parse_streams("0"))) == (2, False)
    assert parse_filters("loss,a,,b") == ["loss", "a,b"]
    for text in ("4", "0:4", "0:1,", "a:1", "-1:1"):
        with pytest.raises(ValueError, match="as in 0:1,1:2"):
            parse_streams(text)


@pytest.mark.parametrize("warm", [True, False])
def test_streams_go_where_the_flags_say_and_files_keep_everything(keeping, warm):
    source = """
        import kit, os
        print("loss", kit.rank())
        os.system("echo child; echo native >/dev/stderr")
    """
    output = Output(
        "logs",
        redirects=parse_streams("0:2,1:3"),
        tee=parse_streams("0:1,1:1"),
        console_ranks=[0],
        stdout_filters=["loss"],
    )
    for _ in range(2):
        keeping.run(keeping.script(source, warm=warm), 3, first_rank=4, output=output)
    tag = f"[{socket.gethostname()} rank {{}}] ".format
    assert keeping.finish() == [f"{tag(4)}loss 4\n{tag(4)}child\n" * 2, ""]
    for attempt in ("attempt_0", "attempt_1"):
        assert log(keeping, f"{attempt}/1/stdout.log") == "loss 5\nchild\n"
        assert log(keeping, f"{attempt}/0/stderr.log") == "native\n"
        matches = sorted(log(keeping, f"{attempt}/filtered_stdout.log").splitlines())
        assert matches == [f"{tag(4)}loss 4", f"{tag(5)}loss 5"]


def test_two_nodes_long_lines_stay_whole_and_a_death_ends_a_line(keeping, tmp_path):
    source = """
        import kit, os
        for _ in range(20):
            for _ in range(10):
                os.write(1 + kit.rank() % 2, b"%d" % kit.rank() * 9000)
            os.write(1 + kit.rank() % 2, b"\\n")
        os.write(1, b"dying")
        os.kill(os.getpid(), 9)
    """
    (tmp_path / "other").mkdir()
    nodes, (reader, writer) = [keeping, Keeping(tmp_path / "other")], os.pipe()
    for index, node in enumerate(nodes):
        node.open(stdout=writer, stderr=writer)
        output = Output("logs", tee=BOTH, prefix=SHORT)
        node.start(node.script(source), 2, first_rank=2 * index, output=output)
    os.close(writer)
    with open(reader) as console:
        lines = [console.readline() for _ in range(4 * 21)]
    for node in nodes:
        node.finish()
    expected = [[f"{rank}|{str(rank) * 90000}\n"] * 20 + [f"{rank}|dying\n"] for rank in range(4)]
    assert sorted(lines) == [line for own in expected for line in own]


def test_a_console_that_takes_nothing_delays_nothing_and_loses_nothing(keeping):
    count = 25_000
    source = f"""
        import kit, os
        for number in range({count}):
            os.write(1, b"%999d\\n" % number)
        open("keeper", "w").write(str(os.getppid()))
    """
    assert keeping.run(keeping.script(source), output=Output("logs", tee=BOTH, prefix="")) == [0]
    status = Path(f"/proc/{(keeping.directory / 'keeper').read_text()}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < 35_000
    shown = keeping.finish()[0]
    assert shown == log(keeping, "attempt_0/0/stdout.log")
    assert list(map(int, shown.splitlines())) == list(range(count))


@pytest.mark.parametrize("end", ["kill", "terminate", "wait"])
def test_a_stalled_console_does_not_keep_the_keeper_alive(keeping, end):
    patience = 0.1 if end == "wait" else 1e9
    keeping.open(f"""
        import signal, stagewire.elastic.keeper.keeper as keeper
        keeper._CONSOLE_PATIENCE = {patience}
        signal.signal(signal.SIGTERM, lambda *_: None)
    """)
    keeping.start(Program("seq", ["200000"], "executable"), output=Output("logs", tee=BOTH))
    keeping.next(Exited)
    keeping.channel.close()
    if end == "kill":
        keeping.process.kill()
    while keeping.process.poll() is None and end == "terminate":
        keeping.process.terminate()  # Until one comes while the agent waits for the keeper.
        with suppress(subprocess.TimeoutExpired):
            keeping.process.wait(0.1)
    assert keeping.process.stderr.read() == b""  # The keeper holds this until it exits.
    assert log(keeping, "attempt_0/0/stdout.log").endswith("\n200000\n")


def test_a_closed_console_or_a_full_disk_leaves_the_other_and_the_worker(keeping):
    (keeping.directory / "logs/attempt_0/0").mkdir(parents=True)
    (keeping.directory / "logs/attempt_0/0/stderr.log").symlink_to("/dev/full")
    reader, writer = os.pipe()
    os.close(reader)
    keeping.open(stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    program = Program("sh", ["-c", "echo out; echo err >&2"], "executable")
    assert keeping.run(program, output=Output("logs", tee=BOTH, prefix=SHORT)) == [0]
    assert (keeping.finish()[1], log(keeping, "attempt_0/0/stdout.log")) == ("0|err\n", "out\n")
    (notice,) = keeping.seen(Notice)
    assert "stderr.log is missing output: No space left" in notice.text


def test_a_replaced_worker_appends_to_its_log(keeping):
    program = Program("sh", ["-c", "echo life ${LIFE:-1}; exec sleep 600"], "executable")
    keeping.start(program, output=Output("logs", tee=BOTH, prefix=SHORT))
    assert keeping.process.stdout.readline() == b"0|life 1\n"
    keeping.send(KillWorker(0))
    keeping.next(Exited)
    keeping.send(Replace(0, {"LIFE": "2"}))
    assert keeping.process.stdout.readline() == b"0|life 2\n"
    assert log(keeping, "attempt_0/0/stdout.log") == "life 1\nlife 2\n"


def show(screen, *writes):
    sources = {tag: Source(tag + b"|") for tag, _ in writes}
    return [b"".join(screen.feed(sources[tag], data)) for tag, data in writes]


def test_a_progress_bar_is_redrawn_in_place_as_it_changes():
    writes = [(b"a", text) for text in (b"\r10%", b"\r20%", b"\r30%\r40%", b"\n", b"x\r", b"\n")]
    assert show(Screen(), *writes) == [
        b"a|10%",
        b"\ra|20%",
        b"\ra|30%\ra|40%",
        b"\n",
        b"",
        b"a|x\n",
    ]


@pytest.mark.parametrize(("columns", "room"), [(None, b"\n"), (80, b"\r\x1b[K"), (4, b"\n")])
def test_a_line_does_not_land_in_another_ranks_bar(columns, room):
    shown = show(Screen(columns), (b"a", b"\r10%"), (b"b", b"hello\n"), (b"a", b"\n"))
    assert shown == [b"a|10%", room + b"b|hello\n", b"a|10%\n"]


def test_a_prompt_is_shown_at_once_on_a_terminal_alone():
    writes = (b"a", b"(Pdb) "), (b"a", b"1\n")
    assert show(Screen(80), *writes) == [b"a|(Pdb) ", b"1\n"]
    assert show(Screen(), *writes) == [b"", b"a|(Pdb) 1\n"]


def test_an_endless_line_is_broken():
    shown = show(Screen(), *[(b"a", b"x" * (LONGEST_LINE // 2))] * 4)
    assert shown == [b"", b"a|" + b"x" * LONGEST_LINE + b"\n"] * 2


@pytest.mark.parametrize("seed", range(5))
def test_lines_come_out_whole_however_they_are_cut(seed):
    draw = random.Random(seed)
    lines = {tag: [b"%d" % n * draw.randrange(4) for n in range(200)] for tag in (b"a", b"b", b"c")}
    left = {tag: b"".join(x + draw.choice([b"\n", b"\r\n"]) for x in lines[tag]) for tag in lines}
    writes = []
    while tags := [tag for tag in left if left[tag]]:
        tag, size = draw.choice(tags), draw.randrange(1, 12)
        writes.append((tag, left[tag][:size]))
        left[tag] = left[tag][size:]
    shown = b"".join(show(Screen(), *writes)).splitlines()
    assert {tag: [x[2:] for x in shown if x.startswith(tag)] for tag in lines} == lines
