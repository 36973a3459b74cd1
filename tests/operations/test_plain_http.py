"""Where plain HTTP is spoken, between two hosts whose control plane has a token."""

import logging.handlers
import socket

import httpx
import pytest

import ctrlplane
from ctrlplane._schema.errors import Unauthorized
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from tests.faults.network import TOKEN, Network
from tests.operations.nginx import nginx
from tests.operations.tunnel import open_tunnel


@pytest.fixture(scope="module")
def hosts():
    """The server's host and another."""
    with Network() as network:
        yield network.switch, network.wired_host()


def serve(host, address="0.0.0.0", **settings):
    def serve(it):
        server = ServerThread(Settings(address, **{"token": TOKEN} | settings))
        return int(it.stack.enter_context(server).url.rpartition(":")[2])

    return host.run(serve)


def list_agents(host, url, token=TOKEN):
    def call(it):
        with ctrlplane.Client(url, token=token) as client:
            return client.list_agents()

    return host.run(call)


def get(host, url, token=None):
    def get(it):
        headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        response = httpx.get(url, headers=headers, trust_env=False)
        return response.status_code, response.headers.get("Location", response.text)

    return host.run(get)


@pytest.fixture
def warnings(hosts):
    """Returns what the servers have logged during the test."""

    def listen(it):
        it.log = logging.handlers.BufferingHandler(1000)
        logging.getLogger("ctrlplane").addHandler(it.log)

    hosts[0].run(listen)
    return lambda: hosts[0].run(lambda it: [record.getMessage() for record in it.log.buffer])


@pytest.mark.parametrize("settings", [{}, {"insecure": True}])
def test_an_old_url_uses_tls(hosts, warnings, settings):
    near, far = hosts
    address = f"{near.address}:{serve(near, **settings)}"
    for scheme in ("https://", "http://", "", "http+plain://"):
        assert list_agents(far, scheme + address) == []
    assert get(far, f"http://{address}/metrics")[0] == 403
    with pytest.raises(Unauthorized, match="MESHRDMA_TOKEN"):
        list_agents(far, address, token=None)
    assert warnings() == []


def test_other_hosts_get_only_probes_and_a_redirect_in_plain_http(hosts, warnings):
    near, far = hosts
    address = f"{near.address}:{serve(near)}"
    assert get(far, f"http://{address}/healthz")[0] == 200
    assert get(far, f"http://{address}/?scope=a") == (307, f"https://{address}/?scope=a")
    for _ in range(2):
        status, text = get(far, f"http://{address}/metrics", TOKEN)
        assert status == 403
        assert "https://" in text
    (warning,) = warnings()
    assert far.address in warning
    assert "change the token" in warning
    assert TOKEN not in warning


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "::"])
def test_the_servers_own_host_may_speak_plain_http(hosts, warnings, wildcard):
    near, _ = hosts
    port = serve(near, wildcard)
    for address in ("127.0.0.1", near.address):
        assert get(near, f"http://{address}:{port}/metrics", TOKEN)[0] == 200
    assert warnings() == []


def test_tunnels_to_and_from_loopback_carry_tls(hosts, warnings):
    near, far = hosts
    port = far.run(open_tunnel, ("127.0.0.1", 0), (near.address, serve(near)))
    assert list_agents(far, f"http://127.0.0.1:{port}") == []
    port = near.run(open_tunnel, (near.address, 0), ("127.0.0.1", serve(near, "127.0.0.1")))
    assert list_agents(far, f"http://{near.address}:{port}") == []
    assert warnings() == []


def test_a_server_without_tls_gets_the_token_only_when_the_client_is_told(hosts):
    near, far = hosts
    address = f"{near.address}:{serve(near, token=None, insecure=True)}"
    assert list_agents(far, address, token=None) == []
    with pytest.raises(ctrlplane.ControlPlaneError, match=rf"not sent.*http\+plain://{address}"):
        list_agents(far, address)
    assert list_agents(far, f"http+plain://{address}") == []

    def with_variable(it):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MESHRDMA_PLAIN_HTTP", "1")
            with ctrlplane.Client(address, token=TOKEN) as client:
                return client.list_agents()

    assert far.run(with_variable) == []


def test_the_connected_address_decides_and_not_the_name(hosts):
    near, far = hosts
    port, address = serve(near, token=None, insecure=True), near.address

    def call(it):
        resolve = socket.getaddrinfo
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve(address, *a, **k))
            with ctrlplane.Client(f"http://localhost:{port}", token=TOKEN) as client:
                client.list_agents()

    with pytest.raises(ctrlplane.ControlPlaneError, match="the token was not sent"):
        far.run(call)


def test_a_plain_proxy_on_another_host_needs_the_servers_flag(hosts, warnings):
    near, far = hosts

    def through_proxy(it, upstream):
        with nginx(upstream) as url, ctrlplane.Client(url, token=TOKEN) as client:
            return client.list_agents()

    with pytest.raises(ctrlplane.ControlPlaneError, match="--plain-http"):
        far.run(through_proxy, f"http://{near.address}:{serve(near)}")
    assert far.run(through_proxy, f"http://{near.address}:{serve(near, plain_http=True)}") == []
    assert warnings() == []
