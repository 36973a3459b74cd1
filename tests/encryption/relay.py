"""Stands between two agents of a test, records what they say, and can alter it."""

import contextlib
import selectors
import socket
import struct
import threading

import msgspec

from meshrdma._wireup.protocol import MAGIC

_MESSAGE = struct.Struct("<4sHI")
_RECORD = struct.Struct("!BHH")
_RECORD_STARTS = {bytes([kind, 3]) for kind in range(20, 24)}

HANG_UP = object()  # Among the units that a fault returns, this ends the connection.


class Stream:
    """One direction of a connection, as a list of units.

    A unit is a message of the handshake, a TLS record, or else whatever has arrived together.
    """

    def __init__(self, sender, source, sink):
        self.sender = sender  # "dialler" or "acceptor"
        self.units = []
        self.reverse = None
        self.has_ended = False  # Its sender has hung up.
        self.source, self.sink, self.unsplit = source, sink, b""

    @property
    def kind(self):
        opening = (self if self.sender == "dialler" else self.reverse).units[:1]
        return "control" if opening and fields_of(opening[0]).get("type") == "Hello" else "lane"


class Relay(contextlib.AbstractContextManager):
    """Passes each unit on as `fault(stream, unit)` says, which returns a list of units."""

    def __init__(self):
        self.streams = []
        self.fault = lambda stream, unit: [unit]
        self._selector = selectors.EpollSelector()
        self._stopping = threading.Event()
        self._sockets = contextlib.ExitStack()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        self._sockets.close()
        self._selector.close()

    def forward(self, near, far):
        server = self._sockets.enter_context(socket.create_server(near))
        self._selector.register(server, selectors.EVENT_READ, lambda: self._accept(server, far))

    def recorded(self, kind, sender):
        return [it for it in self.streams[:] if (it.kind, it.sender) == (kind, sender)]

    def has_seen(self, data):
        return any(data in b"".join(stream.units) for stream in self.streams[:])

    def _serve(self):
        while not self._stopping.is_set():
            for key, _ in self._selector.select(0.01):
                key.data()

    def _accept(self, server, far):
        near = self._sockets.enter_context(server.accept()[0])
        try:
            far = self._sockets.enter_context(socket.create_connection(far))
        except ConnectionError:  # The agent has shut down.
            near.close()
            return
        up, down = Stream("dialler", near, far), Stream("acceptor", far, near)
        up.reverse, down.reverse = down, up
        for stream in (up, down):
            stream.source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(
                stream.source, selectors.EVENT_READ, lambda stream=stream: self._pump(stream)
            )
        self.streams += [up, down]

    def _pump(self, stream):
        data = b""
        with contextlib.suppress(ConnectionError):
            data = stream.source.recv(2**16)
        if not data:
            stream.has_ended = True
            self._selector.unregister(stream.source)
            _pass_on(stream, [HANG_UP])
        stream.unsplit += data
        while 0 < (length := _unit_length(stream.unsplit)) <= len(stream.unsplit):
            unit, stream.unsplit = stream.unsplit[:length], stream.unsplit[length:]
            stream.units.append(unit)
            _pass_on(stream, self.fault(stream, unit))


def _pass_on(stream, units):
    with contextlib.suppress(OSError):  # The receiver has hung up, which its own stream will show.
        for unit in units:
            stream.sink.shutdown(socket.SHUT_WR) if unit is HANG_UP else stream.sink.sendall(unit)


def _unit_length(data):
    """Return 0 while the header is incomplete. No frame of a link is shorter than a record's."""
    if data.startswith(MAGIC):
        return _MESSAGE.size + _MESSAGE.unpack_from(data)[2] if len(data) >= _MESSAGE.size else 0
    if len(data) < _RECORD.size:
        return 0
    return _RECORD.size + _RECORD.unpack_from(data)[2] if is_record(data) else len(data)


def is_record(unit):
    return unit[:2] in _RECORD_STARTS


def fields_of(unit):
    """Return the fields of a message of the handshake, and none for any other unit."""
    return msgspec.msgpack.decode(unit[_MESSAGE.size :]) if unit.startswith(MAGIC) else {}


def with_fields(unit, **changes):
    assert changes.keys() <= fields_of(unit).keys()
    body = msgspec.msgpack.encode(fields_of(unit) | changes)
    return _MESSAGE.pack(*_MESSAGE.unpack_from(unit)[:2], len(body)) + body


def flipped(data, index):
    altered = bytearray(data)
    altered[index] ^= 1
    return bytes(altered)
