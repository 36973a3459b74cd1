"""Parses the `meshrdma` command's arguments.

Each subcommand imports its code only when it runs, so that `--help` is quick.
"""

import sys
from collections.abc import Callable
from typing import Annotated, TypeVar

import typer

from ctrlplane import ControlPlaneError
from ctrlplane._terminal import Json, Token, new_app, one_line_errors, print_json
from meshrdma import MeshError, __version__
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.units import DEFAULT_SIZES, parse_sizes

T = TypeVar("T")

_EXPECTED = (CommandFailed, ControlPlaneError, MemoryError, MeshError, OSError, ValueError)

app = new_app("One-sided tensor transfers between processes, over RDMA, shared memory or TCP.")

Transport = Annotated[
    str | None, typer.Option(help="local, rdma or tcp.", show_default="the best that works")
]
Url = Annotated[
    str | None,
    typer.Option(
        help="Where the control plane is.",
        show_default="$MESHRDMA_CTRL_URL, else http://127.0.0.1:3000",
    ),
]
Scope = Annotated[
    str | None,
    typer.Option(help="The scope that the peer is in.", show_default="the token's, else default"),
]


@app.command()
def version() -> None:
    """Print the installed version."""
    typer.echo(__version__)


@app.command()
def demo(
    agents: Annotated[int, typer.Option(min=2, max=32, help="How many processes.")] = 8,
    transport: Transport = None,
    numpy: Annotated[bool, typer.Option("--numpy", help="Even if torch is installed.")] = False,
    as_json: Json = False,
) -> None:
    """Form a full mesh of processes, exchange tensors and verify every byte."""
    from meshrdma._cli.demo import command

    with one_line_errors("meshrdma", *_EXPECTED):
        report = command.run(agents, transport, force_numpy=numpy)
    _print(report, command.show, as_json)


@app.command()
def bench(
    transport: Transport = None,
    sizes: Annotated[str, typer.Option(help="K, M and G are binary.")] = DEFAULT_SIZES,
    serve: Annotated[
        bool, typer.Option("--serve", help="Be the target of one --peer run at a time.")
    ] = False,
    alias: Annotated[
        str | None, typer.Option(help="The name to serve under.", show_default="a new one")
    ] = None,
    peer: Annotated[
        str | None, typer.Option(metavar="ALIAS", help="Measure against that --serve.")
    ] = None,
    url: Url = None,
    scope: Scope = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Measure latency and bandwidth, between two local processes or against another host."""
    from meshrdma._cli.bench import command

    control_plane = ControlPlaneOptions(url, scope, token)
    with one_line_errors("meshrdma", *_EXPECTED):
        parsed = parse_sizes(sizes)
        if serve:
            if peer is not None or as_json:
                raise ValueError("--serve measures nothing; use --peer and --json at the other end")
            command.serve(control_plane, alias, transport, parsed)
            return
        if alias is not None:
            raise ValueError("--alias goes with --serve")
        if peer is not None:
            report = command.against_peer(control_plane, peer, transport, parsed)
        elif url is not None or scope is not None:
            raise ValueError("--url and --scope go with --serve or --peer")
        else:
            report = command.between_processes(transport, parsed)
    _print(report, command.show, as_json)


@app.command()
def doctor(
    peer: Annotated[str | None, typer.Argument(help="An agent to connect to.")] = None,
    url: Url = None,
    scope: Scope = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Say what this host can do, and how to get the rest. Fails if PEER, --url or a token does."""
    from meshrdma._cli.doctor import command

    with one_line_errors("meshrdma", *_EXPECTED):
        report = command.run(ControlPlaneOptions(url, scope, token), peer)
        _print(report, command.show, as_json)
        if failure := report.failure():
            raise CommandFailed(failure)


@app.command()
def selftest(
    peer: Annotated[
        str | None, typer.Argument(help="The contact that --serve has printed on another host.")
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Be the PEER of one run at a time.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Check only the links whose names contain this."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Move few bytes, so that the rates mean little.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=1, max=3600, help="The seconds that a link or transfer may take.")
    ] = 20,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Check every path of this host, or to PEER, byte for byte. The report holds no secret."""
    from meshrdma._cli.selftest import command
    from meshrdma._cli.selftest.report import show

    with one_line_errors("meshrdma", *_EXPECTED):
        if serve:
            if peer is not None or only or quick or as_json:
                raise ValueError("--serve checks nothing; give PEER and options at the other end")
            command.serve(token, timeout)
            return
        report = command.run(peer, token, only or [], timeout, is_quick=quick)
        _print(report, show, as_json)
        sys.stdout.flush()  # A child that is stuck in a driver would hold up the flush at exit.
        if failure := report.failure():
            raise CommandFailed(failure)


def main() -> None:
    app(prog_name="meshrdma")


def _print(report: T, show: Callable[[T], None], as_json: bool) -> None:
    (print_json if as_json else show)(report)
