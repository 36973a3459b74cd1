"""Turns an endpoint's calls into the work of each case, in the same way for every engine."""

import itertools
import statistics
import time
from collections.abc import Iterator

import numpy as np

from . import timing
from .cases import (
    AFTER_COMPUTING,
    COMPUTING_SECONDS,
    IN_FLIGHT,
    NOTIFY,
    OVERTAKING,
    REGISTER,
    TINY_READ,
    Case,
    ThreadsCase,
)
from .contenders import Endpoint, FullEndpoint
from .timing import Call

_STOP = b"stop"


def call_once(endpoint: Endpoint, case: Case) -> None:
    if case is OVERTAKING:
        next(_overtakings(_full(endpoint)))
    else:
        _prepare(endpoint, case)()
    _finish(endpoint, case)


def measure(endpoint: Endpoint, case: Case, seconds: float) -> dict[str, float]:
    if case is OVERTAKING:
        figures = _measure_overtaking(_full(endpoint), seconds)
    elif isinstance(case, ThreadsCase):
        calls = [endpoint.prepare(case) for _ in range(case.threads)]
        figures = {case.name: timing.in_threads(calls, seconds)}
    elif case is AFTER_COMPUTING:
        call = endpoint.prepare(case)
        figures = {case.name: timing.after_computing(call, COMPUTING_SECONDS, seconds)}
    else:
        call = _prepare(endpoint, case)
        figures = {case.name: timing.median(call, seconds)}
        if case is TINY_READ:
            figures[f"{case.name}-p99"] = timing.p99(call, seconds)
    _finish(endpoint, case)
    return figures


def serve(endpoint: Endpoint, case: Case) -> None:
    """Do the target's part until the initiator has made its last call."""
    if case is NOTIFY:
        send, receive = _full(endpoint).prepare_notifications()
        while (payload := receive()) != _STOP:
            send(payload)
    else:
        endpoint.serve(case)


def _finish(endpoint: Endpoint, case: Case) -> None:
    if case is NOTIFY:
        send, _ = _full(endpoint).prepare_notifications()
        send(_STOP)
    else:
        endpoint.finish(case)


def _prepare(endpoint: Endpoint, case: Case) -> Call:
    if case is REGISTER:
        return _registration(_full(endpoint))
    if case is NOTIFY:
        return _round_trip(_full(endpoint))
    if case is IN_FLIGHT:
        return _in_flight(_full(endpoint))
    return endpoint.prepare(case)


def _registration(endpoint: FullEndpoint) -> Call:
    """A read into the array shows that registering it works. The driver checks those bytes."""
    array = np.zeros(REGISTER.size, np.uint8)
    endpoint.read_into_new(REGISTER, array)
    endpoint.buffers[REGISTER.region][: REGISTER.size] = array
    return endpoint.prepare_registration(array)


def _round_trip(endpoint: FullEndpoint) -> Call:
    send, receive = endpoint.prepare_notifications()
    # Each payload differs from the last, so that a repeated notification is noticed.
    payloads = itertools.cycle([number.to_bytes(NOTIFY.size) for number in range(1024)])

    def round_trip() -> None:
        send(payload := next(payloads))
        if (echo := receive()) != payload:
            raise AssertionError(f"{NOTIFY.name}: sent {payload!r} and got back {echo!r}")

    return round_trip


def _in_flight(endpoint: FullEndpoint) -> Call:
    submit, wait = endpoint.prepare_reads(IN_FLIGHT, IN_FLIGHT.reads())

    def read_all() -> None:
        for transfer in submit():
            wait(transfer)

    return read_all


def _measure_overtaking(endpoint: FullEndpoint, seconds: float) -> dict[str, float]:
    deadline, samples = time.perf_counter() + seconds, []
    for sample in _overtakings(endpoint):
        samples.append(sample)
        if time.perf_counter() > deadline:
            break
    short, long = map(statistics.median, zip(*samples, strict=True))
    return {OVERTAKING.name: short, f"{OVERTAKING.name}-long": long}


def _overtakings(endpoint: FullEndpoint) -> Iterator[tuple[float, float]]:
    """Yield the times of the short read and the long one.

    Both count from before the long one is submitted, since an engine may copy while it submits.
    """
    submit, wait = endpoint.prepare_reads(OVERTAKING, OVERTAKING.reads())
    destination = endpoint.buffers[OVERTAKING.region][OVERTAKING.PIECE : OVERTAKING.size]
    while True:
        destination[:] = 0
        start = time.perf_counter()
        long, short = submit()
        wait(short)
        short_end = time.perf_counter()
        when_done = destination.copy()
        wait(long)
        long_end = time.perf_counter()
        if not np.array_equal(when_done, destination):
            raise AssertionError(f"{OVERTAKING.name}: the short read ended before its bytes came")
        yield short_end - start, long_end - start


def _full(endpoint: Endpoint) -> FullEndpoint:
    if not isinstance(endpoint, FullEndpoint):
        raise TypeError(f"{type(endpoint).__name__} can run only the cases of one blocking call")
    return endpoint
