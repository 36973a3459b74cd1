"""Forbids system calls, as a container's profile or a service's sandbox does.

Each filter holds for good, in the calling thread and in every thread that it starts later.
"""

import ctypes
import errno
import platform
import socket
import struct

_CALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
IS_SUPPORTED = platform.machine() in _CALLS

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def forbid_cross_process_copies():
    readv, writev = _CALLS[platform.machine()]
    _install(
        (_LOAD_WORD, 0, 0, 0),  # the call's number
        (_JUMP_IF_EQUAL, 2, 0, readv),
        (_JUMP_IF_EQUAL, 1, 0, writev),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
    )


def forbid_unix_sockets():
    """Do as systemd's RestrictAddressFamilies does, which leaves socketpair alone."""
    _install(
        (_LOAD_WORD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 2, _SOCKET_CALL[platform.machine()]),
        (_LOAD_WORD, 0, 0, 16),  # the first argument
        (_JUMP_IF_EQUAL, 1, 0, socket.AF_UNIX),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.EAFNOSUPPORT),
    )


def _install(*instructions):
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0)
    _prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program))


def _prctl(*arguments):
    if ctypes.CDLL(None, use_errno=True).prctl(*map(ctypes.c_ulong, (*arguments, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl could not install a seccomp filter")
