"""Grows the process's table of file descriptors before links need it.

The kernel doubles that table on demand, and in a process with threads each doubling takes about
10 ms. A link needs several descriptors, and makes some of them while it has the GIL.
"""

import fcntl
import functools
import logging
import os
import resource

from meshrdma._base.threads import start_thread

_log = logging.getLogger("meshrdma")

_ROOM = 1024


@functools.cache
def grow_table() -> None:
    start_thread("mesh-worker", _open_and_close_high_descriptor)


def _open_and_close_high_descriptor() -> None:
    highest = min(_ROOM, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) - 1
    try:
        with open(os.devnull, "rb", buffering=0) as null:
            os.close(fcntl.fcntl(null, fcntl.F_DUPFD_CLOEXEC, highest))
    except OSError as error:
        _log.debug("the table of descriptors is full already: %s", error)
