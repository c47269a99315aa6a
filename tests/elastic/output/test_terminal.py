"""Workers on a real terminal: drawing, typing, Ctrl-C and Ctrl-Z."""

import os
import re
import select
import signal
import sys
import termios

import pytest

from tests.launcher.launch import COMMAND

# The least of a shell: it owns the terminal, runs one foreground job, and resumes it on SIGUSR1.
SHELL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
if (job := os.fork()) == 0:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    os.tcsetpgrp(0, os.getpid())
    signal.signal(signal.SIGTTOU, signal.SIG_DFL)
    os.execv(sys.argv[1], sys.argv[1:])
signal.signal(signal.SIGUSR1, lambda *_: os.killpg(job, signal.SIGCONT))
while os.WIFSTOPPED(status := os.waitpid(job, os.WUNTRACED)[1]):
    print("job stopped", flush=True)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Screen:
    def __init__(self, launch):
        self.launch = launch
        self.near, self.far = os.openpty()
        termios.tcsetwinsize(self.far, (24, 93))
        self.unread = ""

    def run(self, flags, source):
        return self.launch(
            flags,
            source,
            launcher=[sys.executable, "-c", SHELL, *COMMAND],
            env={"TERM": "xterm-256color"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.far),
        )

    def type(self, text):
        os.write(self.near, text.encode())

    def expect(self, text):
        """Everything up to and including `text`."""
        while text not in self.unread:
            assert select.select([self.near], [], [], 30)[0], self.unread
            self.unread += os.read(self.near, 65536).decode(errors="replace")
        before, _, self.unread = self.unread.partition(text)
        return before + text


@pytest.fixture
def screen(launch):
    screen = Screen(launch)
    yield screen
    os.close(screen.near)
    os.close(screen.far)


def test_a_progress_bar_draws_in_place_and_a_kill_leaves_the_terminal_usable(screen):
    settings = termios.tcgetattr(screen.far)
    job = screen.run(
        "",
        """
        import tty
        from rich.progress import Progress
        with Progress(auto_refresh=False) as progress:
            task = progress.add_task(f"columns={os.get_terminal_size().columns}", total=2)
            progress.update(task, advance=1, refresh=True)
            tty.setraw(0)
            signal.raise_signal(signal.SIGKILL)
        """,
    )
    drawn = screen.expect("50%")
    assert "\x1b[?25l" in drawn
    assert "\r\x1b[2Kcolumns=93" in drawn
    assert "\x1b[?25h\r\nstagewire: rank 0" in screen.expect("failed first")
    assert job.process.wait(60) == 1
    assert termios.tcgetattr(screen.far) == settings


def test_input_and_pdb_read_the_keyboard(screen):
    job = screen.run(
        "--nproc-per-node 2",
        """
        if RANK == 1:
            name = input("name? ")
            import pdb; pdb.set_trace()
            print("done")
        """,
    )
    screen.expect("name? ")
    screen.type("ada\n")
    screen.expect("(Pdb) ")
    screen.type("p name.upper()\n")
    screen.expect("'ADA'")
    screen.expect("(Pdb) ")
    screen.type("c\n")
    screen.expect("done")
    assert job.process.wait(60) == 0


def test_ctrl_z_suspends_the_workers_and_ctrl_c_twice_kills_them(screen):
    job = screen.run(
        "--shutdown-timeout 1e9",
        """
        watched = {signal.SIGINT, signal.SIGCONT}
        signal.pthread_sigmask(signal.SIG_BLOCK, watched)
        print("worker", os.getpid(), "ready")
        while True:
            os.write(1, f"got {signal.sigwait(watched).name}\\n".encode())
        """,
    )
    (worker,) = job.watch(int(re.findall(r"worker (\d+)", screen.expect("ready"))[0]))
    screen.type("\x1a")
    screen.expect("job stopped")
    while state(worker.pid) != "T":  # Only a parent can wait for this.
        assert not worker.ended(within=0.01)
    job.send(signal.SIGUSR1)
    screen.expect("got SIGCONT")
    screen.type("\x03")
    screen.expect("got SIGINT")
    screen.type("\x03")
    assert "got SIGINT" not in screen.expect("ended by SIGKILL")
    assert job.process.wait(60) == 1
    assert worker.ended()


def state(pid):
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()[0]
