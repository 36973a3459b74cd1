"""Forwards a loopback port, as `ssh -L` or a sidecar does, for as long as its process lives."""

import contextlib
import socket
import threading


def open_tunnel(it, near, far):
    """Listen on the address `near`, connect each client to `far`, and return the port."""
    server = socket.create_server(near)

    def accept():
        while True:
            ends = server.accept()[0], socket.create_connection(far)
            for pair in (ends, ends[::-1]):
                threading.Thread(target=_pump, args=pair, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return server.getsockname()[1]


def _pump(source, sink):
    with contextlib.suppress(OSError):  # One end has hung up.
        while data := source.recv(2**16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
