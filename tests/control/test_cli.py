"""The `ctrlplane` command: its flags, signals and error messages."""

import json
import signal
import time
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

from ctrlplane._cli.main import app
from ctrlplane._schema.errors import Unauthorized, Unreachable
from ctrlplane._server.settings import default_store

from .support import CONTACT_SECRET, TIMEOUT


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_busy_server(spawn, connect, join, follow, threads, monkeypatch, number):
    monkeypatch.setenv("MESHRDMA_TOKEN", "t0ken")
    server = spawn("--port", 0)
    with pytest.raises(Unauthorized):
        connect(server, token="other").list_agents()
    client = connect(server)
    waiting = threads.submit(client.list_agents, at_least=2)
    follower = follow(join("a", via=client))
    began = time.monotonic()
    assert server.stop(number) == ""
    assert time.monotonic() - began < 3
    assert server.process.returncode == 0
    assert isinstance(follower.step(), Unreachable)
    assert isinstance(waiting.exception(TIMEOUT), Unreachable)


def test_the_default_store_is_named_by_port(tmp_path, monkeypatch):
    assert default_store(0) == "sqlite:///:memory:"
    assert default_store(3000) == f"sqlite:///{tmp_path}/state/meshrdma/ctrlplane-3000.db"
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert default_store(1) == f"sqlite:///{tmp_path}/.local/state/meshrdma/ctrlplane-1.db"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "--insecure"),
        (["--host", "0.0.0.0", "--token", ""], "--insecure"),
        (["--lease", "0"], "lease must be"),
        (["--store", "redis://x"], "store must be"),
        (["--tls-cert", "missing.pem"], "go together"),
        (["--tls-cert", "missing.pem", "--tls-key", "missing.pem"], "cannot load"),
    ],
)
def test_bad_flags_are_one_line_errors(flags, message):
    result = run("serve", "--port", 0, *flags)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert message in line


def test_a_port_in_use_is_a_one_line_error(server):
    result = run("serve", "--port", urlsplit(server.url).port)
    (line,) = result.output.splitlines()
    assert result.exit_code == 1
    assert "already in use" in line


def test_agents_shows_labels_as_text_and_no_secret(server, connect, join):
    join("[/bold]", via=connect(scope="s"), note="[red]:smile:")
    table = run("agents", "--url", server.url, "--scope", "s").output
    assert "[/bold]" in table
    assert "note=[red]:smile:" in table
    listing = run("agents", "--url", server.url, "--scope", "s", "--json").output
    assert [agent["labels"] for agent in json.loads(listing)] == [{"note": "[red]:smile:"}]
    assert CONTACT_SECRET not in table + listing
    assert "no agents" in run("agents", "--url", server.url).output


def test_agents_without_a_server_fails(closed_port):
    result = run("agents", "--url", f"127.0.0.1:{closed_port}")
    assert result.exit_code == 1
    assert "ctrlplane serve" in result.output
