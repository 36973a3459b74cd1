"""Defines the `ctrlplane` command and its subcommands."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ctrlplane._cli import tables
from ctrlplane._client.client import Client
from ctrlplane._client.scoped_token import scoped_token
from ctrlplane._schema.arguments import check_token
from ctrlplane._schema.errors import ControlPlaneError
from ctrlplane._schema.events import DEFAULT_EVENTS, MOST_EVENTS, Event
from ctrlplane._schema.protocol import (
    DEFAULT_KEEP_SECONDS,
    DEFAULT_LEASE_SECONDS,
    DEFAULT_PORT,
    DEFAULT_SCOPE,
)
from ctrlplane._schema.spelling import did_you_mean
from ctrlplane._schema.topology import TopologyStatus
from ctrlplane._terminal import Json, Token, new_app, one_line_errors, print_json

_one_line_errors = partial(one_line_errors, "ctrlplane", ControlPlaneError, ValueError)

app = new_app("The control plane of meshrdma.")
topology = typer.Typer(
    help="Declare which agents are linked, and check the result.", no_args_is_help=True
)
app.add_typer(topology, name="topology")

Url = Annotated[
    str | None,
    typer.Option(
        help="Where the control plane is; separate replicas with commas.",
        show_default=f"$MESHRDMA_CTRL_URL, else http://127.0.0.1:{DEFAULT_PORT}",
    ),
]
Scope = Annotated[
    str | None,
    typer.Option(
        help="Agents see only their own scope.", show_default=f"the token's, else {DEFAULT_SCOPE}"
    ),
]


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = DEFAULT_PORT,
    store: Annotated[
        str | None,
        typer.Option(
            help="sqlite:///FILE; sqlite:///:memory:; or etcd://HOST:PORT,... for replicas.",
            show_default="a file in $XDG_STATE_HOME/meshrdma, named by port",
        ),
    ] = None,
    token: Token = None,
    lease: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a silent agent stays listed.")
    ] = DEFAULT_LEASE_SECONDS,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without a token.")
    ] = False,
    plain_http: Annotated[
        bool,
        typer.Option("--plain-http", help="Take plain HTTP from other hosts, such as a proxy."),
    ] = False,
    tls_cert: Annotated[
        Path | None, typer.Option(help="A PEM certificate, in place of the token's own.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    keep_finished: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a finished command is remembered.")
    ] = DEFAULT_KEEP_SECONDS,
) -> None:
    """Run a control plane until SIGINT or SIGTERM."""
    # The server is imported here so that the other commands start quickly.
    import asyncio

    from ctrlplane._server.run import serve_until_signalled
    from ctrlplane._server.settings import Settings, default_store
    from ctrlplane._server.store.interface import StoreError

    def announce(url: str) -> None:
        print(f"ctrlplane is listening on {host}, at {url}", flush=True)

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with _one_line_errors(StoreError):
        store = default_store(port) if store is None else store
        settings = Settings(
            host, port, store, token, lease, insecure, tls_cert, tls_key, keep_finished, plain_http
        )
        asyncio.run(serve_until_signalled(settings, announce))


@app.command("token")
def make_token(
    scope: Annotated[str, typer.Option(help="The only scope that the new token is good for.")],
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Its holder can look, but not join or change.")
    ] = False,
    token: Token = None,
) -> None:
    """Print a token for one scope. This needs the administrator's token, and no server."""
    with _one_line_errors():
        print(scoped_token(scope, read_only=read_only, token=token))


@app.command()
def certificate(
    hosts: Annotated[
        list[str], typer.Argument(help="Each name or address by which the server is reached.")
    ],
    token: Token = None,
) -> None:
    """Print the certificate for a browser, curl or Prometheus to trust. This needs no server."""
    from ctrlplane._schema.certificates import authority_for_hosts

    with _one_line_errors():
        if (token := check_token(token)) is None:
            raise ValueError("the certificate comes from the token; set MESHRDMA_TOKEN")
        print(authority_for_hosts(token, hosts), end="")


@app.command()
def agents(
    url: Url = None, scope: Scope = None, token: Token = None, as_json: Json = False
) -> None:
    """List the live agents of a scope."""
    with _client(url, scope, token) as client:
        summaries = client._summaries()
    if as_json:
        print_json(summaries)
    elif summaries:
        tables.agents(summaries)
    else:
        print(f"no agents in scope {client.scope!r} at {client.url}")


@app.command()
def events(
    alias: Annotated[str | None, typer.Argument(help="Only this agent and its links.")] = None,
    limit: Annotated[int, typer.Option(help="How many of the latest to list.")] = DEFAULT_EVENTS,
    url: Url = None,
    scope: Scope = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """List the latest joins, leaves, losses and link failures, oldest first."""
    with _client(url, scope, token) as client:
        found = client.events(alias, limit=limit)
        hint = ""
        if alias is not None and not found and not as_json:
            known = {event["alias"] for event in client.events(limit=MOST_EVENTS)}
            hint = did_you_mean(alias, known.union(client.list_agents()), scan_all=True)
    if as_json:
        print_json(found)
    elif found:
        tables.events(msgspec.convert(found, list[Event]))
    else:
        of_alias = "" if alias is None else f" of {alias!r}"
        print(f"no events{of_alias} in scope {client.scope!r} at {client.url}{hint}")


@topology.command()
def apply(
    file: Annotated[Path, typer.Argument(help="YAML or JSON, with a list `links`.")],
    url: Url = None,
    scope: Scope = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Replace the scope's topology. A file with a mistake changes nothing."""
    with _client(url, scope, token) as client:
        client.apply_topology(file)
        if as_json:
            print_json(client.get_topology())
        else:
            print(f"applied to scope {client.scope!r}")
            tables.rules(_status(client))


@topology.command()
def status(
    url: Url = None, scope: Scope = None, token: Token = None, as_json: Json = False
) -> None:
    """Compare the wanted links with the actual ones, and say why any are down."""
    with _client(url, scope, token) as client:
        (print_json if as_json else tables.topology)(_status(client))


@app.command()
def drain(
    alias: str,
    url: Url = None,
    scope: Scope = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Have an agent take no more commands, finish its work and then stop."""
    with _client(url, scope, token) as client:
        client.drain(alias)
    _confirm(alias, "drain", as_json)


@app.command()
def stop(
    alias: str,
    url: Url = None,
    scope: Scope = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Have an agent's program stop now: its `wait_stopped` returns."""
    with _client(url, scope, token) as client:
        client.stop(alias)
    _confirm(alias, "stop", as_json)


def main() -> None:
    app(prog_name="ctrlplane")


def _status(client: Client) -> TopologyStatus:
    return msgspec.convert(client.topology_status(), TopologyStatus)


def _confirm(alias: str, order: str, as_json: bool) -> None:
    if as_json:
        print_json({"alias": alias, "order": order})
    else:
        print(f"told {alias!r} to {order}")


@contextmanager
def _client(url: str | None, scope: str | None, token: str | None) -> Iterator[Client]:
    with _one_line_errors(), Client(url, scope, token) as client:
        yield client
