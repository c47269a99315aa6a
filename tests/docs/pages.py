"""Reads the manual: its pages, and the blocks of code in them."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


class Block(NamedTuple):
    language: str
    path: Path
    line: int
    text: str


def tokens(page):
    return MarkdownIt().enable("table").parse(PAGES[page].read_text("utf-8"))


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def blocks():
    """By `page#heading`, with a number after it from a language's second block there."""
    found, seen = {}, Counter()
    for page, path in PAGES.items():
        place, parsed = page, tokens(page)
        for index, token in enumerate(parsed):
            if token.type == "heading_open" and token.tag != "h1":
                place = f"{page}#{anchor(parsed[index + 1].content)}"
            elif token.type == "fence":
                seen[place, token.info] += 1
                count = seen[place, token.info]
                name = place if count == 1 else f"{place} {count}"
                found[name, token.info] = Block(token.info, path, token.map[0] + 1, token.content)
    return found


def code_in(page):
    """All that the page sets as code, inline or in blocks."""
    every = [each for token in tokens(page) for each in (token, *(token.children or ()))]
    return "\n".join(token.content for token in every if token.type in ("code_inline", "fence"))
