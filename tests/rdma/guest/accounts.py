"""Runs a process as an ordinary user, since root may lock any memory and open any device."""

import os
import resource

import meshrdma

_NOBODY = 65534


def as_nobody(url, memlock=resource.RLIM_INFINITY):
    """Return a `prepare` step for `Mesh.target`."""

    def prepare(it):
        # Load what an agent imports on demand, as only root may be able to read this Python.
        meshrdma.start_peer_agent(url, device="rxe1").shutdown()
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)

    return prepare
