"""Helpers that inspect links and run the `ctrlplane` command."""

import subprocess
import sys

from meshrdma._testing import Hooks
from tests.support.waiting import eventually


def links_of(agents):
    """Return the links that these agents have, as sorted pairs of aliases."""
    ends = {
        (agent.alias, alias)
        for agent in agents
        for alias, peer in Hooks(agent).peers().items()
        if peer.link is not None
    }
    return {tuple(sorted(end)) for end in ends}


def pairs(text):
    return {tuple(sorted(word.split("-"))) for word in text.split()}


def converged(client, wanted):
    def check():
        status = client.topology_status()
        return status["converged"] and status["wanted"] == wanted and status

    return eventually(check, f"{wanted} links")


def command(client, *arguments):
    options = ["--url", client.url, "--scope", client.scope]
    return subprocess.run(
        [sys.executable, "-m", "ctrlplane", *map(str, arguments), *options],
        capture_output=True,
        text=True,
        timeout=60,
    )


def dashboard(client, **request):
    """Return what the status page would show."""
    return client._call("/v1/dashboard", {"scope": client.scope, **request}, dict)
