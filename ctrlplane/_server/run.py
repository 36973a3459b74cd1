"""Starts a server and stops it again."""

import asyncio
import errno
import ipaddress
import logging
import resource
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ctrlplane._schema.addresses import with_zone
from ctrlplane._schema.errors import ControlPlaneError
from ctrlplane._server.garbage import collect_only_on_growth
from ctrlplane._server.http.acceptor import Acceptor
from ctrlplane._server.http.app import build_app
from ctrlplane._server.http.plain import refuse_from_other_hosts
from ctrlplane._server.services.services import Services
from ctrlplane._server.settings import Settings
from ctrlplane._server.store import open_store
from ctrlplane._server.tls import contexts_for

_BACKLOG = 4096  # All agents reconnect at once after a restart.
_IDLE_CONNECTION_SECONDS = 3600.0
_DRAIN_SECONDS = 0.2

_http_log = logging.getLogger("ctrlplane.http")


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[str]:
    """Run a server until the block ends, and yield its URL."""
    tls = await asyncio.to_thread(contexts_for, settings)
    async with AsyncExitStack() as stack:
        # Bind first, so that a server that is started twice reports the busy port and not the
        # locked store.
        listener = stack.enter_context(_listen(settings))
        store = await open_store(settings.store)
        stack.push_async_callback(store.close)
        services = Services(store, settings)
        await services.start()
        app = build_app(services, settings.token)
        if tls is not None and not settings.plain_http:
            refuse_from_other_hosts(app)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,  # This is how a watch learns that its agent has gone.
            shutdown_timeout=_DRAIN_SECONDS,
            keepalive_timeout=_IDLE_CONNECTION_SECONDS,
            auto_decompress=False,  # A small compressed body could outgrow the size limit.
            access_log=None,
            logger=_http_log,
        )
        await runner.setup()
        assert runner.server is not None
        acceptor = Acceptor(listener, runner.server, tls)
        stack.push_async_callback(acceptor.drop_connections)
        stack.push_async_callback(runner.cleanup)
        stack.callback(services.stop)
        stack.callback(acceptor.stop)
        acceptor.start()
        yield _url(listener, settings)


async def serve_until_signalled(settings: Settings, ready: Callable[[str], None]) -> None:
    # Each agent holds two sockets or more, and the usual soft limit is only 1024 descriptors.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    sys.unraisablehook = _report_unless_bad_server_name
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(settings) as url:
        collect_only_on_growth()
        ready(url)
        await stop.wait()


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        # Prefer IPv4, since a client's default URL is 127.0.0.1.
        found = socket.getaddrinfo(with_zone(host), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        ip = ipaddress.ip_address(address[0])
        if not ip.is_loopback and settings.token is None and not settings.insecure:
            raise ValueError(
                f"{host} is not a loopback address, so anyone who reaches it could join and read "
                "the agents' memory; set a token (`ctrlplane serve` also takes --insecure)"
            )
        dual = family == socket.AF_INET6 and ip.is_unspecified
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=dual)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ControlPlaneError(
                f"port {port} on {host} is already in use; stop what holds it or choose another"
            ) from error
        raise ControlPlaneError(
            f"cannot listen on {host} port {port} ({error}); choose an address of this machine, "
            "and give the port apart from it"
        ) from error


def _url(listener: socket.socket, settings: Settings) -> str:
    address, port = listener.getsockname()[:2]
    # A client cannot connect to a wildcard address. A host name is kept, since a certificate names
    # it.
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, settings.host)
    is_public = settings.token is not None and not ipaddress.ip_address(address).is_loopback
    scheme = "https" if is_public or settings.tls_cert is not None else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _report_unless_bad_server_name(failure: "sys.UnraisableHookArgs") -> None:
    """The ssl module reports each handshake whose server name is not ASCII, as anyone's may be."""
    error = failure.exc_value
    if not (isinstance(error, UnicodeDecodeError) and error.encoding == "ascii"):
        sys.__unraisablehook__(failure)


def _hide_request_text(record: logging.LogRecord) -> bool:
    """Keep aiohttp from logging a line that it could not parse, which may hold the token."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "refused a request that is not valid HTTP (%s)", (error.code,)
        record.exc_info = None
    return True


_http_log.addFilter(_hide_request_text)
