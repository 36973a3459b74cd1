"""Agents in a process that has a low limit on open files."""

import array
import contextlib
import logging
import os
import resource
import socket

import numpy as np
import pytest

import meshrdma
from meshrdma._base import file_limit
from meshrdma._transports import _shm
from tests.support.mesh import random_bytes
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually

both_transports = pytest.mark.parametrize("transport", ["local", "tcp"])
NOBODY = 65534
LARGE = 5 * 2**20


def limited(soft, hard):
    def prepare(it):
        os.environ["MESHRDMA_PROGRESS_THREADS"] = "4"  # the default on the largest hosts
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        it.files, it.warnings = [], []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: it.warnings.append(record.getMessage())
        logging.getLogger("meshrdma").addHandler(handler)

    return prepare


def open_all_but(it, left):
    """Return how many files the program could open."""
    with contextlib.suppress(OSError):
        while True:
            it.files.append(os.open(os.devnull, os.O_RDONLY))
    count = len(it.files)
    for _ in range(left):
        os.close(it.files.pop())
    return count


def close_files(it):
    while it.files:
        os.close(it.files.pop())


def soft_limit(it):
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@both_transports
def test_200_peers_that_connect_at_once_fit_and_leave_the_program_room(mesh, transport):
    mesh.url = None  # Direct agents start faster.
    server = mesh.target("server", prepare=limited(1024, 1024))
    expected, contact = server.register("x", 2**16), server.contact

    def start(it):
        os.environ["MESHRDMA_PROGRESS_THREADS"] = "4"
        resource.setrlimit(resource.RLIMIT_NOFILE, (16384, 16384))
        options = {"scope": scope, "transports": [transport], "host": "127.0.0.1"}
        it.agents = [meshrdma.start_direct_agent(**options) for _ in range(200)]

    def connect(it):
        it.connections = [agent.connect_to(contact) for agent in it.agents]

    def read(it):
        transports = {connection.wait(DEADLINE).transport for connection in it.connections}
        reads = [agent.remote("server", "x").read() for agent in it.agents]
        assert all(np.array_equal(read.wait(DEADLINE), expected) for read in reads)
        return transports

    peers, scope = Process(), mesh.scope
    mesh.callback(peers.kill)
    peers.run(start, timeout=3 * DEADLINE)
    server.freeze()
    peers.run(connect)
    server.thaw()
    assert peers.run(read, timeout=3 * DEADLINE) == {transport}
    assert server.run(open_all_but, 0) > 150


@pytest.mark.parametrize("dialler", ["short", "ample"])
def test_a_tcp_link_with_one_pair_of_sockets_carries_everything(mesh, dialler):
    mesh.transport = "tcp"
    short, ample = mesh.target("short", prepare=limited(256, 256)), mesh.agent("ample")
    expected = short.register("x", LARGE)
    assert ample.connect_to("short").wait(DEADLINE).note is None
    for number in range(40):
        agent = mesh.agent(f"peer-{number}")
        if dialler == "short":
            short.run(lambda it, alias: bool(it.agent.connect_to(alias).wait()), agent.alias)
        if note := agent.connect_to("short").wait(DEADLINE).note:
            break
    assert number > 4
    assert "ulimit -n" in note

    remote = agent.remote("short", "x")
    reads = [remote.read(), remote[:8].read()]
    assert np.array_equal(reads[0].wait(DEADLINE), expected)
    assert np.array_equal(reads[1].wait(DEADLINE), expected[:8])
    remote.write(written := random_bytes(LARGE, 1)).wait(DEADLINE)
    assert np.array_equal(short.contents("x"), written)
    agent.register_tensor("y", expected)
    back = short.run(lambda it, alias: it.agent.remote(alias, "y").read().wait(), agent.alias)
    assert np.array_equal(back, expected)


@pytest.mark.parametrize(("transport", "left"), [("local", 0), ("tcp", 0), ("tcp", 12)])
def test_at_the_limit_both_ends_name_it_and_the_link_comes_once_there_is_room(
    mesh, transport, left
):
    mesh.transport = transport
    full, agent = mesh.target("full", prepare=limited(256, 256)), mesh.agent("agent")
    mesh.agent("other")
    full.run(lambda it: it.agent.list_mem_keys("other"))  # This opens its sockets for requests.
    full.run(open_all_but, left)
    named = f"process {full.pid} .* limit of 256 open files.*ulimit -n"

    def is_named(wait):
        with pytest.raises(meshrdma.MeshError) as caught:
            wait()
        return "open files" in str(caught.value) and caught.match(named)

    connection = agent.connect_to("full")
    eventually(lambda: is_named(lambda: connection.wait(0.1)))
    eventually(lambda: is_named(agent.notify("full", b"", timeout=0.3).wait))
    assert any("limit of 256" in it for it in full.run(lambda it: it.warnings))
    eventually(
        lambda: is_named(lambda: full.run(lambda it: it.agent.connect_to("agent").wait(0.1)))
    )
    full.run(close_files)
    assert connection.wait(DEADLINE).transport == transport


@both_transports
def test_the_soft_limit_is_raised_only_once_it_is_reached(mesh, transport):
    mesh.transport = transport
    server = mesh.target("server", prepare=limited(256, 4096))
    mesh.agent().connect_to("server").wait(DEADLINE)
    assert server.run(soft_limit) == 256
    server.run(open_all_but, 0)
    assert mesh.agent().connect_to("server").wait(DEADLINE).note is None
    assert server.run(soft_limit) == 4096


def test_a_link_waits_while_its_user_has_too_many_descriptors_in_flight(mesh):
    """Only a user who is not root has that limit."""

    def link(it):
        one, two = (meshrdma.start_direct_agent(host="127.0.0.1") for _ in range(2))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        sender, receiver = socket.socketpair()
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0] * 200))]
        for _ in range(2):
            sender.sendmsg([b"x"], rights)
        outcomes, send = [], _shm.send_descriptors
        _shm.send_descriptors = lambda *args: outcomes.append(sent := send(*args)) or sent
        connection = one.connect_to(two.contact)
        eventually(lambda: outcomes.count(False) > 3, "several refusals")
        receiver.close()
        return connection.wait(DEADLINE).transport

    process = Process()
    mesh.callback(process.kill)
    if os.geteuid() == 0:
        # The first agent imports modules that the other user may be unable to read.
        process.run(lambda it: meshrdma.start_direct_agent(host="127.0.0.1").shutdown())
        process.run(lambda it: os.setuid(NOBODY))
    assert process.run(link) == "local"


def test_a_forked_child_inherits_no_claims(mesh):
    def fork_during_a_set_up(it):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with file_limit.claim(150):
            if (pid := os.fork()) == 0:
                os._exit(not file_limit.make_room(150))
        return os.waitpid(pid, 0)[1]

    process = Process()
    mesh.callback(process.kill)
    assert process.run(fork_during_a_set_up) == 0
