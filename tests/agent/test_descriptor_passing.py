"""Only the peer can hand its descriptors to a shared-memory link, and a refusal keeps none."""

import os
import secrets
import socket

import psutil
import pytest

from meshrdma import TransportUnavailable
from meshrdma._testing import Hooks
from meshrdma._transports import _shm

TOKEN = bytes(range(32))


@pytest.mark.parametrize(
    ("token", "count", "message"),
    [
        (bytes(32), 5, "other than the peer"),
        (TOKEN[:8], 7, "other than the peer"),
        (TOKEN, 0, "did not arrive"),
        (TOKEN, 4, "did not arrive"),
    ],
)
def test_a_wrong_token_or_missing_descriptors_are_refused(mesh, token, count, message):
    name = secrets.token_hex()
    link = _shm.open_link(Hooks(mesh.agent()).new_peer("stranger"), name)
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(f"\0{name}")
        socket.send_fds(sock, [token], [writer] * count)
    os.close(writer)
    with pytest.raises(TransportUnavailable, match=message):
        _shm.join_link(link, TOKEN, False)
    link.close("refused", "")
    assert os.read(reader, 1) == b""  # Nobody holds the other end any more.
    os.close(reader)
    assert f"@{name}" not in {it.laddr for it in psutil.Process().net_connections("unix")}
