"""Prints tables and JSON for the command-line tools of both packages."""

import json
from collections.abc import Iterable, Sequence

import msgspec


def print_json(report: object) -> None:
    print(json.dumps(msgspec.to_builtins(report), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    # rich is imported here so that `serve` and --json start quickly.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # rich would read a str as markup.
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = 1_000_000  # Keep each row on one line, for grep.
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def printable(text: str) -> str:
    """Escape control characters, so that text from another agent cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
