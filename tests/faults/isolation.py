"""Isolates a new process by namespace, clock or user. It must not have any threads yet."""

import ctypes
import functools
import os
import signal
import subprocess
from pathlib import Path

from tests.support.needs import require

NOBODY = 65534

_CLONE_NEWTIME = 0x80
_CLONE_NEWPID = 0x20000000
_CLONE_NEWNET = 0x40000000
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4

_libc = ctypes.CDLL(None, use_errno=True)


def require_root():
    require(os.geteuid() == 0, "root", "run the tests as root")


def require_namespaces():
    require_root()
    require(_may_unshare(), "network and pid namespaces", "give the container CAP_SYS_ADMIN")


@functools.cache
def _may_unshare():
    probe = subprocess.run("unshare --net --pid --fork true", shell=True, capture_output=True)
    return probe.returncode == 0


def enter_new_network():
    _check(_libc.unshare(_CLONE_NEWNET))


def enter_new_pid_namespace():
    """Returns in a child that is pid 1 there, and that dies with the process that called this."""
    _check(_libc.unshare(_CLONE_NEWPID))
    _continue_in_child()


def _continue_in_child():
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    _check(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))


def shift_clock(seconds):
    """Returns in a child whose monotonic clock differs from this host's, as another host's does."""
    _check(_libc.unshare(_CLONE_NEWTIME))
    Path("/proc/self/timens_offsets").write_text(f"monotonic {seconds} 0")
    _continue_in_child()


def become(user, *, traceable=True):
    """Switch user. A process that is not traceable is closed to process_vm_readv, as under Yama."""
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    _check(_libc.prctl(_PR_SET_DUMPABLE, int(traceable), 0, 0, 0))


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
