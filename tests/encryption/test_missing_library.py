"""A host that has no OpenSSL refuses the links that must be encrypted, and makes the others."""

import os

import numpy as np
import pytest

from meshrdma import TransportUnavailable
from tests.faults.network import Network
from tests.support.mesh import start_agent
from tests.support.waiting import DEADLINE

TCP = {"transports": ["tcp"]}
REMEDY = r"cannot encrypt.*missing\.so.*install OpenSSL.*MESHRDMA_LIBSSL.*MESHRDMA_ENCRYPT=0"


@pytest.fixture
def lose_library(tmp_path):
    return lambda it: os.environ.update(MESHRDMA_LIBSSL=str(tmp_path / "missing.so"))


def read(user, owner):
    """Return the transport and the encryption of the link that has carried a read."""
    expected, contact = owner.register("data", 100_000), owner.contact

    def read(it):
        connection = it.agent.connect_to(contact).wait(DEADLINE)
        data = it.agent.remote(connection.peer_alias, "data").read().wait(DEADLINE)
        assert np.array_equal(data, expected)
        return connection.transport, connection.encryption

    return user.run(read)


@pytest.mark.system
@pytest.mark.parametrize("lacking", ["dialler", "acceptor"])
def test_a_link_between_hosts_is_refused_and_the_remedy_works(lose_library, lacking):
    with Network() as network:
        hosts = {"dialler": network.wired_host(), "acceptor": network.wired_host()}
        hosts[lacking].run(lose_library)
        for alias, host in hosts.items():
            host.start(None, alias, {"token": "shared"})
        with pytest.raises(TransportUnavailable, match=REMEDY) as caught:
            read(*hosts.values())
        assert ("at 'acceptor', the host" in str(caught.value)) == (lacking == "acceptor")

        for alias, host in hosts.items():
            host.run(lambda it: (it.agent.shutdown(), os.environ.update(MESHRDMA_ENCRYPT="0")))
            host.start(None, alias, {"token": "shared"})
        assert read(*hosts.values()) == ("tcp", "none")


@pytest.mark.system
def test_agents_of_one_host_that_listen_beyond_loopback_need_no_library(lose_library):
    def link(it, address):
        agents = [start_agent(None, None, {"token": "shared", "host": address}) for _ in range(2)]
        connection = agents[0].connect_to(agents[1].contact).wait(DEADLINE)
        return connection.transport, connection.encryption

    with Network() as network:
        host = network.wired_host()
        host.run(lose_library)
        assert host.run(link, host.address) == ("local", "none")


@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_links_over_loopback_need_no_library(mesh, lose_library, transport):
    user, owner = (mesh.target(prepare=lose_library, transports=[transport]) for _ in range(2))
    assert read(user, owner) == (transport, "none")


@pytest.mark.parametrize("transports", [["tcp"], ["tcp", "local"]], ids=["port", "unix"])
@pytest.mark.parametrize("lacking", ["dialler", "acceptor"])
def test_asking_for_encryption_never_gives_plain_tcp(mesh, lose_library, lacking, transports):
    """Where the control socket is a Unix socket, only the lanes find the library missing."""
    user, owner = (
        mesh.target(prepare=lose_library if end == lacking else None, encrypt=True, **options)
        for end, options in [("dialler", {"transports": transports}), ("acceptor", TCP)]
    )
    with pytest.raises(TransportUnavailable, match=REMEDY):
        read(user, owner)
