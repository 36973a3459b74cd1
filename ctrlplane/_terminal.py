"""What the command-line tools of both packages share: options, errors, tables and JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import msgspec
import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Token = Annotated[str | None, typer.Option(envvar="MESHRDMA_TOKEN", help="The shared secret.")]


def new_app(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,  # They can show local variables, such as the token.
    )


@contextmanager
def one_line_errors(program: str, *expected: type[Exception]) -> Iterator[None]:
    """Report any of the `expected` errors without a traceback, and exit with status 1."""
    try:
        yield
    except expected as error:
        typer.echo(f"{program}: {printable(str(error))}", err=True)
        raise typer.Exit(1) from None


def print_json(report: object) -> None:
    print(json.dumps(msgspec.to_builtins(report), indent=2))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, fit: bool = True
) -> None:
    """With `fit`, a table that is wider than the terminal is folded within its columns."""
    # rich is imported here so that `serve` and --json start quickly.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))  # rich would read a str as markup.
    console = Console()
    if fit and console.is_terminal:
        console.print(table)
        return
    console.width = 1_000_000  # Keep each row on one line, for grep.
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def printable(text: str) -> str:
    """Escape control characters, so that text from another agent cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
