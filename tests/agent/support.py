"""Small tools for tests whose agents share this process."""

import contextlib
import itertools
import socket

import numpy as np

from meshrdma._testing import Hooks
from tests.support.mesh import random_bytes
from tests.support.waiting import DEADLINE

_serials = itertools.count()


@contextlib.contextmanager
def closed_port():
    """Yield a loopback port that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def record_of(agent):
    """Return the record that `agent` gives the control plane, including its port and secret."""
    return Hooks(agent).record()


def fetch(reader, owner, name):
    """Read all the bytes of a region through the mesh."""
    remote = reader.get_handle(name, owner.alias)
    landing = np.zeros(remote.nbytes, np.uint8)
    local = reader.register_tensor(f"landing-{next(_serials)}", landing)
    reader.read(owner.alias, [(local, remote, 0, 0, remote.nbytes)]).wait(DEADLINE)
    reader.unregister_memory_region(local.name)
    return landing.tobytes()


def store(writer, owner, name, data, offset=0):
    local = writer.register_tensor(f"source-{next(_serials)}", data, "r")
    writer.write(owner.alias, [(local.name, name, 0, offset, len(data))]).wait(DEADLINE)
    writer.unregister_memory_region(local.name)


def check_reads(reader, owner):
    serial = next(_serials)
    data = random_bytes(100, serial)
    owner.register_tensor(f"probe-{serial}", data)
    assert fetch(reader, owner, f"probe-{serial}") == data.tobytes()
    owner.unregister_memory_region(f"probe-{serial}")
