"""Times a blocking call with as little of the harness in the figure as possible."""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

Call = Callable[[], object]

# Reading the clock costs about as much as the fastest calls, so those are timed in blocks.
_BLOCK_SECONDS = 100e-6
_MIN_SAMPLES = 3
_SLOW_SECONDS = 2.0  # a call this long is timed once


def median(call: Call, seconds: float) -> float:
    """The typical duration of one call, from about `seconds` of calling."""
    warm_up = _blocks(call, 1, seconds / 8, at_least=1)
    if warm_up[0] > _SLOW_SECONDS:
        return warm_up[0]
    calls = max(1, int(_BLOCK_SECONDS / statistics.median(warm_up)))
    return statistics.median(_blocks(call, calls, seconds, at_least=_MIN_SAMPLES)) / calls


def p99(call: Call, seconds: float) -> float:
    """Time single calls, since a block of calls would average the tail away."""
    clock = time.perf_counter
    samples = []
    end = clock()
    deadline = end + seconds
    while end < deadline:
        start = clock()
        call()
        end = clock()
        samples.append(end - start)
    return sorted(samples)[len(samples) * 99 // 100]


def after_computing(call: Call, computing: float, seconds: float) -> float:
    """The typical duration of a call that follows `computing` seconds of a busy Python loop."""
    clock = time.perf_counter
    samples: list[float] = []
    deadline = clock() + seconds
    while len(samples) < _MIN_SAMPLES or clock() < deadline:
        busy_until = clock() + computing
        while (start := clock()) < busy_until:
            pass
        call()
        samples.append(clock() - start)
    return statistics.median(samples)


def in_threads(calls: Sequence[Call], seconds: float) -> float:
    """The elapsed time divided by the number of calls, while a thread repeats each of `calls`."""
    clock = time.perf_counter
    started: list[float] = []
    barrier = threading.Barrier(len(calls), lambda: started.append(clock()), timeout=60)

    def count_calls(call: Call) -> tuple[int, float]:
        barrier.wait()
        count, end, deadline = 0, started[0], started[0] + seconds
        while end < deadline:
            call()
            count, end = count + 1, clock()
        return count, end

    with ThreadPoolExecutor(len(calls)) as threads:
        counts, ends = zip(*threads.map(count_calls, calls), strict=True)
    return float((max(ends) - started[0]) / sum(counts))


def idle_cpu(seconds: float) -> float:
    """The share of one core that this process, with all its threads, uses while left alone."""
    time.sleep(seconds / 4)  # The brief spinning that follows a transfer does not count.
    cpu, start = time.process_time(), time.perf_counter()
    time.sleep(seconds)
    return (time.process_time() - cpu) / (time.perf_counter() - start)


def _blocks(call: Call, calls: int, seconds: float, *, at_least: int) -> list[float]:
    clock = time.perf_counter
    samples: list[float] = []
    deadline = clock() + seconds
    while len(samples) < at_least or clock() < deadline:
        block = repeat(None, calls)
        start = clock()
        for _ in block:
            call()
        samples.append(clock() - start)
    return samples
