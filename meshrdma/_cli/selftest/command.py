"""`meshrdma selftest` checks every path of this host, or of a pair of hosts, byte for byte."""

import contextlib
import secrets
import sys
import time
from collections.abc import Sequence

import meshrdma
from meshrdma._cli import children
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.selftest import hosts, inventory
from meshrdma._cli.selftest.checks import Effort
from meshrdma._cli.selftest.report import Report, Row
from meshrdma._cli.selftest.runner import Runner
from meshrdma._cli.selftest.target import AgentOptions
from meshrdma._cli.serving import serve_until_stopped
from meshrdma._wireup import contacts

_FULL, _QUICK = (32 << 20, 0.1), (128 << 10, 0.0)  # the bytes of a transfer, and seconds per rate
_HOW_TO_PAIR = "run `meshrdma selftest --serve` on the other host, and here the line that it prints"


def run(
    peer: str | None, token: str | None, only: Sequence[str], timeout: float, *, is_quick: bool
) -> Report:
    if peer is not None and not peer.startswith(contacts.PREFIX):
        raise ValueError(f"PEER is not a contact; {_HOW_TO_PAIR}")
    if peer is not None and token is None:
        raise ValueError(f"PEER needs its token, in MESHRDMA_TOKEN; {_HOW_TO_PAIR}")
    started, effort = time.monotonic(), Effort(*(_QUICK if is_quick else _FULL), timeout)
    children.preload(__name__)
    here = inventory.take(timeout)
    facts, rows = {"this host": here.facts}, []
    options = AgentOptions("tcp", timeout, token, "127.0.0.1" if peer is None else None)
    with contextlib.ExitStack() as stack:
        there: hosts.TargetHost = hosts.ThisHost(here, options)
        if peer is not None:
            there = hosts.OtherHost(stack.enter_context(options.start()), peer, timeout)
            facts["the peer"] = there.inventory.facts
        runner = Runner(here, there, options, effort)
        try:
            for row in runner.run_all(only):
                rows.append(row)
                if sys.stderr.isatty():
                    print(f"Checked {row.title()}", file=sys.stderr)
        except KeyboardInterrupt:  # What has been found so far is still worth a report.
            rows.append(Row("the remaining links", failures={"all": "interrupted"}))
        finally:
            runner.stop()
            try:
                there.stop_target()
            except (CommandFailed, meshrdma.MeshError) as error:
                rows.append(Row("the peer", failures={"link": str(error)}))
    if not rows:
        raise ValueError("no link has such a name; give --only a word from the LINK column")
    return Report(facts, rows, effort.size, time.monotonic() - started).without_secrets(token)


def serve(token: str | None, timeout: float) -> None:
    """Start targets for one other host at a time, until SIGINT or SIGTERM."""
    options = AgentOptions("tcp", timeout, token or secrets.token_hex(16))
    children.preload(__name__)
    host = hosts.ThisHost(inventory.take(timeout), options)
    with contextlib.ExitStack() as stack:
        stack.callback(host.stop_target)
        agent = stack.enter_context(options.start())
        hosts.start_serving(agent, host)
        # Only a token that was made for this run is ever printed.
        where = "On the other host, with the same token" if token else "On the other host"
        setting = "" if token else f"MESHRDMA_TOKEN={options.token} "
        serve_until_stopped(agent, f"{where}: {setting}meshrdma selftest {agent.contact}")
