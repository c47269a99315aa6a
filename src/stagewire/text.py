"""Keeps users' text, such as a layer's or a host's name, from acting on the terminal."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal shows and obeys none."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
