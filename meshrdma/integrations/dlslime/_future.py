"""DLSlime's future."""

import meshrdma


class Future:
    """A `meshrdma.Transfer`, which is `native`, whose result is DLSlime's status for success."""

    __slots__ = ("native",)

    def __init__(self, native: meshrdma.Transfer) -> None:
        self.native = native

    def wait(self) -> int:
        """Block until the transfer is done and return 0, or raise its error."""
        self.native.wait()
        return 0

    def wait_for(self, timeout_seconds: float) -> int | None:
        """Wait as `wait` does, but return None if the transfer is still under way by then."""
        try:
            self.native.wait(max(timeout_seconds, 0))
        except TimeoutError:
            if not self.native.done():
                return None
        return self.wait()

    def imm_data(self) -> int:
        return self.native.imm_data()

    # These answer as a DLSlime that was built without its time trace does.

    def time_trace_enabled(self) -> bool:
        return False

    def time_trace_start_ns(self) -> int:
        return 0

    time_trace_end_ns = time_trace_elapsed_ns = time_trace_start_ns
