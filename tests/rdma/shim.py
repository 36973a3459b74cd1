"""Builds shim.c, which wraps libibverbs to inject faults and limits, and controls it."""

import ctypes
import sys
import types

from tests.rdma import building


def _counters(names):
    fields = [(name, ctypes.c_uint64) for name in names.split()]
    return type("Counters", (ctypes.Structure,), {"_fields_": fields})


# The fields are in the order of shim.c's structures.
_Limits = _counters(
    "reads_served reads_initiated inline_bytes send_slots message_bytes region_bytes vendor_id"
)
_Seen = _counters(
    "faults excesses longest_message "
    "path_mtu gid_index service_level traffic_class ack_timeout reads_outstanding "
    "pinnings_held queue_bytes"
)


def build():
    return building.library("shim")


class Shim:
    """The loaded shim. Loading it globally has the effect of LD_PRELOAD in a running process."""

    def __init__(self, **limits):
        assert "meshrdma._transports._rdma" not in sys.modules, "libibverbs is loaded already"
        self._library = ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)
        self._library.shim_fail.argtypes = [ctypes.c_char_p, ctypes.c_long, ctypes.c_long]
        self._library.shim_fail.restype = None
        in_force = _Limits.in_dll(self._library, "shim_limits")
        for name, value in limits.items():
            assert hasattr(in_force, name), f"the shim has no limit called {name}"
            setattr(in_force, name, value)

    def fail(self, call, *, after=0, times=sys.maxsize):
        """Let `call` succeed `after` times, then make it fail with EIO."""
        self._library.shim_fail(call.encode(), after, times)

    def stop_failing(self):
        self.fail("", times=0)

    def hold_pinning(self, length):
        """Make each registration of just that many bytes wait for `resume_pinning`."""
        ctypes.c_uint64.in_dll(self._library, "shim_held_length").value = length

    def resume_pinning(self):
        self.hold_pinning(0)

    def seen(self):
        """Return the counts of failed and over-limit calls, and the last queue pair's settings."""
        seen = _Seen.in_dll(self._library, "shim_seen")
        return types.SimpleNamespace(**{name: getattr(seen, name) for name, _ in seen._fields_})


def install(**limits):
    """Return a `prepare` step for `Mesh.target`, which gives the process `it.shim`."""

    def prepare(it):
        it.shim = Shim(**limits)

    return prepare
