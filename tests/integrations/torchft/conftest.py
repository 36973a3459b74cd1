import contextlib

import pytest

import meshrdma
from meshrdma.integrations.torchft import MeshTransport


@pytest.fixture(params=["local", "tcp"])
def make_transport(request):
    with contextlib.ExitStack() as stack:

        def make():
            agent = stack.enter_context(meshrdma.start_direct_agent(transports=[request.param]))
            transport = MeshTransport(agent)
            stack.callback(transport.shutdown)
            return transport

        yield make


@pytest.fixture
def pair():
    source, receiver = MeshTransport(), MeshTransport()
    yield source, receiver
    source.shutdown()
    receiver.shutdown()
