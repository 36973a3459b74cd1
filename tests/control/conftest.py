"""Fixtures that start servers, connect clients and join members that have no data plane."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import ctrlplane
from ctrlplane._client.http.endpoint import Endpoint
from ctrlplane._client.membership import Membership
from ctrlplane._schema.models import Changes
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings

from .support import TIMEOUT, Follower, ServerProcess, record


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("MESHRDMA_TOKEN", raising=False)
    monkeypatch.delenv("MESHRDMA_CTRL_URL", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    """Starts a server in this process, with any Settings."""
    return lambda **settings: stack.enter_context(ServerThread(Settings(**settings)))


@pytest.fixture
def spawn(stack):
    """Runs `ctrlplane serve` with the given flags."""

    def spawn(*flags):
        server = ServerProcess(*flags)
        stack.enter_context(server.process)
        stack.callback(server.process.kill)
        server.wait_ready()
        return server

    return spawn


@pytest.fixture
def server(start):
    return start(lease=60)


@pytest.fixture
def connect(request, stack):
    """Makes a client of the given server, or of the `server` fixture."""

    def connect(server=None, **options):
        url = (server or request.getfixturevalue("server")).url
        return stack.enter_context(ctrlplane.Client(url, **options))

    return connect


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def join(request):
    """Joins an agent through the client `via`, or through the `client` fixture."""

    def join(alias, changes=None, *, via=None, replace=False, timeout=TIMEOUT, **labels):
        member = Membership(via or request.getfixturevalue("client"), timeout=timeout)
        member.join(record(alias, **labels), changes or Changes(), replace=replace)
        return member

    return join


@pytest.fixture
def follow(stack):
    """Starts a watch. Its snapshot is in `.snapshot`, unless `wait` is false."""

    def follow(member, *, everyone=False, wait=True):
        follower = Follower(member.watch(everyone=everyone))
        stack.callback(follower.close)
        if wait:
            batch = follower.step()
            assert batch.snapshot
            follower.snapshot = {view.alias: view for view in batch.views}
        return follower

    return follow


@pytest.fixture
def sent(monkeypatch):
    """The body of every request that a client has tried to send during the test."""
    bodies, build = [], Endpoint.request

    def request(self, path, body, timeout):
        bodies.append(body)
        return build(self, path, body, timeout)

    monkeypatch.setattr(Endpoint, "request", request)
    return bodies


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def closed_port():
    """A loopback port that is held, so nothing else can answer there, but refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
