"""The checks, each of which moves bytes between two buffers and compares all of the destination."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import meshrdma
from meshrdma._cli.bench.command import percentile, sorted_durations
from meshrdma._cli.errors import CommandFailed
from meshrdma._cli.selftest import requests
from meshrdma._cli.selftest.buffers import Buffer, Window
from meshrdma._cli.selftest.target import Compare, Receive, Refill, Register, Request

_WHOLE, _NOTHING = Window(), Window(end_row=0)
_STRIDED = Window(first_row=1, row_step=3, first_column=5, columns=1021)
# These lie on both sides of the limits for an inline write and for a page.
_SMALL = [Window(1, 2, first_column=3, columns=columns) for columns in (1, 61, 4099)]
_MOST_UNTIMED_BYTES = 2 << 20  # This is enough for several slices, and for the rendezvous.
_IN_FLIGHT = 8


@dataclass(frozen=True)
class Effort:
    size: int
    seconds_per_rate: float
    timeout: float


class Ends:
    """A buffer in the initiator and one in the target, for one check."""

    def __init__(
        self, agent: meshrdma.PeerAgent, peer: str, memories: tuple[str, str], effort: Effort
    ) -> None:
        self.agent, self.peer, self.effort = agent, peer, effort
        self.paths: set[str] = set()  # what `Transfer.path` has said
        self._memories = memories

    def allocate(self, *, is_timed: bool = False, is_registered: bool = True) -> None:
        size = self.effort.size if is_timed else min(self.effort.size, _MOST_UNTIMED_BYTES)
        name = f"selftest-{secrets.token_hex(4)}"
        self.local_seed, self.remote_seed = _seed(), _seed()
        self.local = Buffer(
            self.agent, name if is_registered else None, self._memories[0], size, self.local_seed
        )
        self.ask(Register(name, self._memories[1], size, self.remote_seed))
        self.remote = self.agent.remote(self.peer, name)

    def refill(self) -> None:
        """Give both ends new bytes, so that an earlier transfer cannot pass for the next."""
        self.local_seed, self.remote_seed = _seed(), _seed()
        self.ask(Refill(self.remote_seed))
        self.local.fill(self.local_seed)

    def ask(
        self, request: Request, send: Callable[[bytes], meshrdma.Transfer] | None = None
    ) -> Any:
        return requests.ask(self.agent, self.peer, request, self.effort.timeout, send)

    def mover(self, direction: str, window: Window) -> Callable[..., meshrdma.Transfer]:
        """Return a function that submits a "read" or a "write" of the window."""
        move, view = getattr(self.remote[window.slices], direction), self.local.view(window)
        return lambda notify=None: move(view, notify=notify, timeout=self.effort.timeout)

    def move(self, direction: str, window: Window) -> None:
        transfer = self.mover(direction, window)()
        transfer.wait()
        self.paths.add(str(transfer.path))
        self.compare(direction, window)

    def compare(self, direction: str, window: Window) -> None:
        if direction == "read":
            _require_none(self.local.difference(self.remote_seed, window), "after a read")
        else:
            _require_none(self.ask(Compare(self.local_seed, window)), "after a write")


# A check raises if it fails, and may return a rate in bytes per second.
Check = Callable[[Ends], float | None]


def read(ends: Ends) -> float:
    return _rate(ends, "read")


def write(ends: Ends) -> float:
    return _rate(ends, "write")


def small(ends: Ends) -> None:
    ends.allocate()
    _both_ways(ends, *_SMALL)


def strided(ends: Ends) -> None:
    ends.allocate()
    _both_ways(ends, _STRIDED)


def unregistered(ends: Ends) -> None:
    ends.allocate(is_registered=False)
    _both_ways(ends, _SMALL[-1])
    ends.paths.clear()  # So little is staged by choice, which says nothing of GPUDirect.
    _both_ways(ends, _WHOLE)


def messages(ends: Ends) -> None:
    """A notification must come after its write's bytes, and a message must arrive whole."""
    ends.allocate()
    found = ends.ask(Compare(ends.local_seed, _WHOLE), ends.mover("write", _WHOLE))
    _require_none(found, "when a write's notification came")
    ends.refill()
    sending = ends.agent.send(ends.peer, ends.local.view(_WHOLE), timeout=ends.effort.timeout)
    ends.ask(Receive())
    sending.wait()
    _require_none(ends.ask(Compare(ends.local_seed, _WHOLE)), "after a send")


def revocation(ends: Ends) -> None:
    """The target unregisters its buffer amid writes, and no byte may land afterwards."""
    ends.allocate()
    submit = ends.mover("write", _WHOLE)
    transfers = [submit() for _ in range(_IN_FLIGHT)]
    ends.ask(Refill(_seed(), unregister_first=True))
    _finish(transfers, meshrdma.StaleRegion)
    for direction in ("write", "read"):
        try:
            ends.mover(direction, _WHOLE)().wait()
        except (meshrdma.StaleRegion, meshrdma.RegionNotFound):
            continue
        raise CommandFailed(f"a {direction} of memory that is no longer registered succeeded")
    _require_none(ends.ask(Compare(0, _NOTHING)), "after unregistering")


def cancelling(ends: Ends) -> None:
    """No byte of a cancelled transfer may land after it has ended, and the link must go on."""
    ends.allocate()
    for direction in ("read", "write"):
        submit = ends.mover(direction, _WHOLE)
        transfers = [submit() for _ in range(_IN_FLIGHT)]
        for transfer in reversed(transfers):
            transfer.cancel()
        _finish(transfers, meshrdma.TransferCancelled)
        ends.refill()
        ends.move(direction, _STRIDED)


RATES: tuple[Check, ...] = (read, write)
ALL: tuple[Check, ...] = (*RATES, small, strided, unregistered, messages, revocation, cancelling)


def _rate(ends: Ends, direction: str) -> float:
    ends.allocate(is_timed=True)
    ends.move(direction, _WHOLE)
    submit = ends.mover(direction, _WHOLE)
    durations = sorted_durations(lambda: submit().wait(), ends.effort.seconds_per_rate)
    ends.compare(direction, _WHOLE)
    return ends.effort.size / percentile(durations, 50)


def _both_ways(ends: Ends, *windows: Window) -> None:
    for window in windows:
        for direction in ("read", "write"):
            ends.move(direction, window)
            ends.refill()


def _finish(transfers: list[meshrdma.Transfer], allowed: type[meshrdma.MeshError]) -> None:
    for transfer in transfers:
        error = transfer.exception()
        if isinstance(error, meshrdma.TransferTimeout) or not isinstance(error, allowed | None):
            raise error


def _require_none(difference: str | None, when: str) -> None:
    if difference is not None:
        raise CommandFailed(f"{when}, {difference}")


def _seed() -> int:
    return secrets.randbits(63)
