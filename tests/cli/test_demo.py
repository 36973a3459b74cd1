"""`meshrdma demo`."""

import psutil
import pytest

from meshrdma._cli.demo.member import Member
from meshrdma._cli.errors import CommandFailed
from tests.cli.support import TIMEOUT, error_of, output_of, report_of, running
from tests.support.waiting import eventually


def test_eight_agents_exchange_torch_tensors_by_default():
    report = report_of("demo")
    assert (report["agents"], report["tensors"], report["links"]) == (8, "torch", {"local": 28})
    assert report["verified_bytes"] == 2 * 8 * 7 * report["tensor_bytes"]
    assert list(report["seconds"]) == ["start", "connect", "read", "write", "verify"]


def test_table_names_the_transport():
    text = output_of("demo", "--agents", "3", "--transport", "tcp", "--numpy")
    assert "3 over tcp" in text
    assert "6 numpy tensors" in text
    assert "Verified every byte: 12 MiB" in text


def test_unknown_transport():
    assert "the transports are" in error_of("demo", "--numpy", "--transport", "pigeon")


def test_a_missing_write_is_noticed(mesh):
    first, second = (Member(mesh.agent(f"agent-{rank}"), rank, 2, "numpy") for rank in range(2))
    first.read()
    with pytest.raises(CommandFailed, match="written from agent-1 has the wrong bytes"):
        first.verify()
    second.write()
    assert first.verify()


def test_a_killed_agent_ends_the_demo_and_all_the_others():
    with running("demo", "--numpy", "--agents", "16") as process:
        demo = psutil.Process(process.pid)

        def agents():  # They are the fork server's children.
            return [agent for child in demo.children() for agent in child.children()]

        eventually(lambda: len(agents()) > 1, "the first agent's start")
        min(agents(), key=lambda agent: (agent.create_time(), agent.pid)).kill()
        # The pipes close only when every process that inherited them has gone.
        _, errors = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 1
    (line,) = errors.splitlines()
    assert "died of signal 9" in line
