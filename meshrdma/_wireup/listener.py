"""Accepts connections on the agent's one port, and on its Unix socket.

The first message says what a connection is: Hello begins a control socket, and LaneHello a tcp
lane's socket for a link that is being set up.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator

from meshrdma._base import file_limit, fork_safety, network
from meshrdma._base.event_loop import EventLoop
from meshrdma._errors import MeshError
from meshrdma._wireup import auth, same_host
from meshrdma._wireup.auth import Handshake, Identity
from meshrdma._wireup.channel import SetupSocket, set_no_delay
from meshrdma._wireup.protocol import Failure, Hello, LaneHello

_log = logging.getLogger("meshrdma")

# Beyond this many the oldest connection is dropped, so silent clients cannot lock others out.
_MAX_UNAUTHENTICATED = 256
# Beyond this many, a process that is short of descriptors accepts slowly, to spare its program's.
_FEW_UNAUTHENTICATED = 16
_HELLO_TIMEOUT = 10.0
_ACCEPT_RETRY = 0.1


class Listener:
    """The listening sockets. The port is bound at construction. They accept once `serve` is called.

    After construction, only the event loop thread may use it.
    """

    def __init__(self, host: str, port: int) -> None:
        sock = network.listen(host, port)
        self._sockets = [fork_safety.shield(sock)]
        self.bound_to = (int(sock.family), sock.getsockname())
        self.address = network.bound_address(sock)
        self.port: int = sock.getsockname()[1]
        self._unauthenticated: dict[asyncio.Task[None], SetupSocket] = {}
        self._expected: dict[bytes, asyncio.Future[SetupSocket]] = {}
        self._event_loop: EventLoop | None = None
        # Closing this lets a process without descriptors accept a dialler, and tell it so.
        self._spare: int | None = None

    def listen_on_same_host(self, run: str) -> None:
        """Open the Unix socket too. Call this before `serve`, and before anyone knows the run."""
        self._user = os.geteuid()
        if (sock := same_host.listen(run)) is not None:
            self._sockets.append(fork_safety.shield(sock))

    def listen_everywhere(self) -> None:
        """Accept on the same port of every address too. Call this after `serve`."""
        assert self._event_loop is not None
        self._sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sock = network.listen(network.wildcard(), self.port, shares_port=True)
        self._sockets.append(fork_safety.shield(sock))
        self._start_accepting(self._event_loop, sock)

    def serve(
        self, event_loop: EventLoop, me: Identity, admit: Callable[[Handshake], Awaitable[None]]
    ) -> None:
        """Start accepting, and call `admit` with each handshake that succeeds.

        `admit` takes over the handshake's channel, or raises the MeshError to answer with.
        """
        self._event_loop, self._me, self._admit = event_loop, me, admit
        for sock in self._sockets:
            self._start_accepting(event_loop, sock)

    def close(self) -> None:
        for sock in self._sockets:
            if self._event_loop is not None and sock.fileno() >= 0:
                self._event_loop.loop.remove_reader(sock.fileno())
            sock.close()
        self._close_spare()
        for task in self._unauthenticated:
            task.cancel()

    @contextlib.contextmanager
    def expecting(self, lane_token: bytes) -> Iterator[asyncio.Future[SetupSocket]]:
        """Yield a future for the socket that presents `lane_token`. It closes with the block."""
        arrival = self._expected[lane_token] = asyncio.get_running_loop().create_future()
        try:
            yield arrival
        finally:
            del self._expected[lane_token]
            if arrival.done() and not arrival.cancelled():
                arrival.result().close()

    def _start_accepting(self, event_loop: EventLoop, listening: socket.socket) -> None:
        if (fd := listening.fileno()) >= 0:
            self._open_spare()
            event_loop.loop.add_reader(fd, self._accept, event_loop, listening)

    def _pause(self, event_loop: EventLoop, listening: socket.socket) -> None:
        if event_loop.loop.remove_reader(listening.fileno()):
            event_loop.loop.call_later(_ACCEPT_RETRY, self._start_accepting, event_loop, listening)

    def _open_spare(self) -> None:
        if self._spare is None:
            try:
                self._spare = os.eventfd(0)
            except OSError as error:
                _log.debug("there is no spare descriptor for now: %s", error)

    def _close_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            os.close(spare)

    def _next_socket(self, event_loop: EventLoop, listening: socket.socket) -> socket.socket:
        try:
            sock = listening.accept()[0]
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            if not file_limit.make_room(1):
                self._close_spare()
                self._pause(event_loop, listening)  # The end of the pause opens the spare again.
            return listening.accept()[0]
        self._open_spare()
        return sock

    def _accept(self, event_loop: EventLoop, listening: socket.socket) -> None:
        try:
            sock = self._next_socket(event_loop, listening)
        except (BlockingIOError, ConnectionAbortedError):
            return  # The client gave up first.
        except OSError as error:
            _log.warning("cannot accept a link: %s; check `ulimit -n`", error)
            self._pause(event_loop, listening)
            return
        if len(self._unauthenticated) >= _FEW_UNAUTHENTICATED and not file_limit.has_reserve():
            self._pause(event_loop, listening)
        if sock.family == socket.AF_UNIX and same_host.user_at(sock) != self._user:
            sock.close()  # Another user's agent sees the same, and dials the port instead.
            return
        if len(self._unauthenticated) >= _MAX_UNAUTHENTICATED:
            next(task for task in self._unauthenticated if not task.cancelling()).cancel()
        channel = SetupSocket(sock, _HELLO_TIMEOUT)
        task = event_loop.spawn(self._identify(channel))
        self._unauthenticated[task] = channel
        task.add_done_callback(self._close_if_unclaimed)

    def _close_if_unclaimed(self, task: asyncio.Task[None]) -> None:
        if (channel := self._unauthenticated.pop(task, None)) is not None:
            channel.close()

    async def _identify(self, channel: SetupSocket) -> None:
        """Authenticate a new connection and pass it to its owner, or tell it why it is refused."""
        task = asyncio.current_task()
        assert task is not None
        try:
            try:
                if not channel.is_same_host:
                    set_no_delay(channel.socket)
                hello = await channel.receive(Hello | LaneHello)
                if isinstance(hello, Hello):
                    await self._admit(await auth.authenticate_as_acceptor(channel, self._me, hello))
                elif (arrival := self._expected.get(hello.lane_token)) and not arrival.done():
                    arrival.set_result(channel)
                else:
                    raise MeshError("no link is waiting for that data socket")
                del self._unauthenticated[task]
            except MeshError as error:
                _log.debug("refused a connection: %s", error)
                await channel.send(Failure.of(error))
        except OSError as error:
            _log.debug("a connection broke off before it was a link: %r", error)
