"""What plain sockets achieve on a path: the baseline for batches that cross it."""

import socket
import statistics
import time

_STREAM_BYTES = 64 << 20
_STREAMS = 5
_PINGS = 100
_TIMEOUT = 60.0


def measure(listener: socket.socket) -> tuple[float, float]:
    """Return the round-trip time and a stream's bytes a second, with a peer that runs `answer`."""
    listener.settimeout(_TIMEOUT)
    with _tuned(listener.accept()[0]) as sock:
        round_trip = statistics.median(_fetch(sock, bytearray(8)) for _ in range(_PINGS))
        buffer = bytearray(_STREAM_BYTES)
        stream = statistics.median(_fetch(sock, buffer) for _ in range(_STREAMS))
    return round_trip, _STREAM_BYTES / stream


def answer(address: tuple[str, int]) -> None:
    source = memoryview(b"\xa5" * _STREAM_BYTES)
    with _tuned(socket.create_connection(address, _TIMEOUT)) as sock, sock.makefile("rb") as asks:
        while request := asks.read(8):
            sock.sendall(source[: int.from_bytes(request)])


def _fetch(sock: socket.socket, buffer: bytearray) -> float:
    start, rest = time.perf_counter(), memoryview(buffer)
    sock.sendall(len(buffer).to_bytes(8))
    while rest:
        if not (count := sock.recv_into(rest)):
            raise ConnectionError("the plain stream ended early")
        rest = rest[count:]
    seconds = time.perf_counter() - start
    if buffer.count(0xA5) != len(buffer):
        raise AssertionError("the plain stream brought the wrong bytes")
    return seconds


def _tuned(sock: socket.socket) -> socket.socket:
    sock.settimeout(_TIMEOUT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return sock
