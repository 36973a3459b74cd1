"""What the engine costs beyond the machine's floor. The bounds hold on an otherwise idle host."""

import statistics

import pytest

from benchmarks import floors
from benchmarks.compare import timing
from meshrdma._cli.bench import cases

_ROUNDS = 5


@pytest.mark.benchmark(group="8 B", max_time=0.3)
def test_small_tcp_read_against_a_raw_round_trip(benchmark, report_figure):
    with cases.local_pair("tcp", 8) as initiator, initiator.case("read", 8) as call:
        benchmark(call)
        # The two alternate, so that a change in the machine's speed affects both.
        ratio = statistics.median(
            timing.median(call, 0.2) / floors.tcp_round_trip(seconds=0.2).p50
            for _ in range(_ROUNDS)
        )
    if ratio < 0.5:
        pytest.skip("the read beat its floor, whose two ends must have shared a core; host is busy")
    benchmark.extra_info["raw_round_trips"] = ratio
    report_figure(f"an 8 B tcp read takes {ratio:.2f} polled raw round trips")
    assert ratio <= 1.75


def test_idle_cpu(initiator, report_figure):
    with initiator.case("read", 8) as call:
        call()
    share = timing.idle_cpu(2.0)  # this process also holds the control plane
    report_figure(f"idle on {initiator.connection.transport}: {share:.3%} of a core")
    assert share < 0.005
