"""`meshrdma bench`."""

import pytest

import ctrlplane
from meshrdma._cli.bench import cases
from meshrdma._cli.control_plane import ControlPlaneOptions
from meshrdma._cli.errors import CommandFailed
from tests.cli.support import TIMEOUT, error_of, flags_for, output_of, report_of, running


def test_between_local_processes():
    report = report_of("bench", "--sizes", "3,1M")
    assert (report["transport"], report["encryption"]) == ("local", "none")
    assert [row["bytes"] for row in report["sizes"]] == [3, 1 << 20]
    for row in report["sizes"]:
        assert 0 < row["read_p50_seconds"] <= row["read_p99_seconds"]
        assert row["read_bytes_per_second"] > 0
        assert row["write_bytes_per_second"] > 0


def test_against_a_server(mesh):
    with running("bench", "--serve", "--alias", "far", "--sizes", "4K", *flags_for(mesh)) as server:
        assert "--peer far" in server.stdout.readline()
        client = ("bench", "--peer", "far", *flags_for(mesh))
        text = output_of(*client, "--sizes", "4K", "--transport", "tcp")
        assert all(part in text for part in ("over tcp", "Not local", "4 KiB", "Verified"))
        assert "nothing is encrypted" in text.splitlines()[0]
        assert "serves up to 4 KiB, not 8 KiB" in error_of(*client, "--sizes", "8K")
        server.terminate()
        assert server.wait(TIMEOUT) == 0


def test_a_peer_that_is_absent_or_no_server(mesh):
    client = ("bench", "--peer", "far", *flags_for(mesh))
    assert "there is no agent 'far'" in error_of(*client)
    mesh.agent("far")
    assert "is not running `meshrdma bench --serve`" in error_of(*client)


def test_an_unreachable_control_plane(dead_url):
    assert dead_url in error_of("bench", "--peer", "far")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--sizes", "big"], "'big' is not a size"),
        (["--serve", "--peer", "far"], "--serve measures nothing"),
        (["--scope", "lab"], "go with --serve or --peer"),
    ],
)
def test_wrong_arguments(arguments, complaint):
    assert complaint in error_of("bench", *arguments)


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_transfer_that_moved_nothing_is_noticed(mesh, direction):
    with cases.target(ControlPlaneOptions(mesh.url, mesh.scope), "far", None, 64):
        initiator = cases.Initiator(mesh.agent(), "far", 64)
        with initiator.case(direction, 64) as call:
            call()
        with pytest.raises(CommandFailed, match="wrong bytes"), initiator.case(direction, 64):
            pass


def test_a_server_obeys_a_stop(mesh):
    with running("bench", "--serve", "--alias", "far", "--sizes", "8", *flags_for(mesh)) as server:
        assert "Serving" in server.stdout.readline()
        with ctrlplane.Client(mesh.url, mesh.scope) as client:
            client.stop("far")
        assert (server.wait(20), server.stdout.read()) == (0, "Stopped.\n")
