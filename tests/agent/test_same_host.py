"""Agents on one host link over a Unix socket, whichever transport then carries their bytes."""

import fcntl
import sys
import termios
import time

import numpy as np
import psutil
import pytest

from meshrdma import TransportUnavailable
from meshrdma._transports import _shm
from meshrdma._wireup import descriptor_exchange, same_host
from meshrdma._wireup.channel import encode
from tests.agent.support import check_reads, closed_port
from tests.conformance import seccomp
from tests.support.mesh import Mesh
from tests.support.waiting import DEADLINE, eventually


@pytest.fixture
def mesh(ctrl_url):
    with Mesh(ctrl_url) as mesh:
        yield mesh


def walled(mesh, alias, **options):
    return mesh.agent(alias, advertise=f"127.0.0.1:{mesh.enter_context(closed_port())}", **options)


def test_shared_memory_needs_no_port(mesh):
    one, two = walled(mesh, "one"), walled(mesh, "two")
    assert one.connect_to("two").wait(DEADLINE).transport == "local"
    check_reads(one, two)


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0", "::1"])
def test_tcp_lanes_find_the_port_that_the_peer_really_has(mesh, host):
    one, two = (walled(mesh, name, host=host, transports=["tcp", "local"]) for name in "ab")
    assert one.connect_to("b").wait(DEADLINE).transport == "tcp"
    check_reads(one, two)
    check_reads(two, one)


def test_without_the_unix_socket_local_is_passed_over_with_the_reason(mesh, monkeypatch):
    monkeypatch.setattr(same_host, "connect", lambda run: None)
    one, two = mesh.agent(), mesh.agent()
    connection = one.connect_to(two.alias).wait(DEADLINE)
    assert "Unix socket" in connection.passed_over["local"]
    check_reads(one, two)
    with pytest.raises(TransportUnavailable, match="Unix socket"):
        mesh.agent().connect_to(two.alias, transport="local").wait(DEADLINE)


@pytest.mark.skipif(not seccomp.IS_SUPPORTED, reason="the filter does not know this processor")
def test_an_agent_that_may_open_no_unix_socket_links_without_one(mesh):
    target = mesh.target("confined", prepare=lambda it: seccomp.forbid_unix_sockets())
    expected, dialler, acceptor = target.register("x", 8), mesh.agent(), mesh.agent().alias
    assert np.array_equal(dialler.remote("confined", "x").read().wait(DEADLINE), expected)
    reasons = target.run(lambda it: it.agent.connect_to(acceptor).wait(DEADLINE).passed_over)
    assert "Unix socket" in reasons["local"]


def test_descriptors_may_arrive_before_the_refusal_ahead_of_them_is_read(mesh, monkeypatch):
    def refuse_once(it):
        refusals, send = [False], _shm.send_descriptors
        _shm.send_descriptors = lambda *arguments: refusals.pop() if refusals else send(*arguments)

    def join_late(link, fd):
        def unread():
            return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)

        if not links:
            eventually(lambda: unread() > len(encode(descriptor_exchange._WITHOUT)), "both")
        links.append(link)
        return join(link, fd)

    links, join = [], _shm.join_link
    monkeypatch.setattr(_shm, "join_link", join_late)
    mesh.target("target", prepare=refuse_once)
    assert mesh.agent().connect_to("target").wait(DEADLINE).transport == "local"
    assert all(link is links[0] for link in links)  # The first set-up has worked.


def test_a_link_takes_four_descriptors_and_gives_them_back(mesh):
    target, first, second = mesh.target("target"), mesh.agent(), mesh.agent()
    target.register("x", 8)
    count = psutil.Process(target.run(lambda it: psutil.Process().pid)).num_fds
    first.remote("target", "x").read().wait(DEADLINE)
    second.remote("target", "x").read().wait(DEADLINE)
    with_both = count()
    second.shutdown()
    eventually(lambda: count() == with_both - 4, "the end of the link's descriptors")


def test_a_ring_wakes_its_target_more_often_than_a_socket_can_hold_bytes(mesh):
    expected = mesh.target("target").register("x", 2**16)
    tiny_pieces = mesh.agent().remote("target", "x")[::64]
    for _ in range(400):
        assert np.array_equal(tiny_pieces.read().wait(DEADLINE), expected[::64])
        time.sleep(0.001)  # The target's progress thread falls asleep.
