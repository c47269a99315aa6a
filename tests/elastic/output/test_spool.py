"""What becomes of messages that nobody reads."""

import os

from stagewire.elastic.output.spool import Spool


def test_a_stalled_reader_loses_the_oldest_whole_messages_and_is_told():
    reader, writer = os.pipe()
    said = []
    spool = Spool(writer, "events", "the pipe", said.append)
    messages = [f"{number} ".encode() * 50_000 + b"\n" for number in range(100)]
    for message in messages:
        spool.write(message)
    with open(reader, "rb") as pipe:
        got = list(iter(pipe.readline, messages[-1]))
        spool.close()
        assert pipe.read() == b""
    assert got == [message for message in messages if message in got]
    assert sum(map(len, got)) < 5 << 20
    assert sum(int(text.split()[0]) for text in said) == len(messages) - len(got) - 1
    assert said[0].endswith("events were dropped while the pipe stalled")
