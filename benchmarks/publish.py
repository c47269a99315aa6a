"""Rewrites the tables and charts of docs/performance.md from the figures that runs have left.

A table stands between `<!-- table: TITLE -->` and `<!-- end -->`, and a chart likewise after
`<!-- chart: TITLE -->`. Result files from other machines, given as arguments, are taken in first.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from benchmarks import charts, results

PAGE = results.FOLDER.with_suffix(".md")
_REGION = re.compile(r"<!-- (table|chart): ([^\n]+) -->\n.*?<!-- end -->", re.DOTALL)


def markdown(columns: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        cells = [re.sub(r"^\[red\](.*)", r"**\1**", cell).replace("|", r"\|") for cell in cells]
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(columns), "|---|" + "---:|" * (len(columns) - 1), *map(line, rows)])


def chart(title: str, table: dict[str, Any]) -> str:
    name = re.sub(r"\W+", "-", title.lower()) + ".svg"
    results.FOLDER.mkdir(exist_ok=True)
    charts.draw(table["races"], results.FOLDER / name)
    return f"![{title}: the time of each library]({results.FOLDER.name}/{name})"


def main(files: list[str]) -> None:
    for file in files:
        for title, table in json.loads(Path(file).read_text()).items():
            results.store(title, table)
    tables, text = results.load(), PAGE.read_text()

    def fill(region: re.Match[str]) -> str:
        kind, title = region.groups()
        if (table := tables.get(title)) is None:
            print(f"no figures for the {kind} {title!r}, so it stays as it is")
            return region[0]
        body = chart(title, table) if kind == "chart" else markdown(*results.cells(table))
        return f"<!-- {kind}: {title} -->\n\n{body}\n\n<!-- end -->"

    PAGE.write_text(_REGION.sub(fill, text))
    for title in sorted(tables.keys() - {title for _, title in _REGION.findall(text)}):
        print(f"the page has no place for {title!r}; mark one with <!-- table: {title} -->")


if __name__ == "__main__":
    main(sys.argv[1:])
