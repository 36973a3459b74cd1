"""The comparison's workers, which the driver calls through the product's `BaseChild`."""

import pytest

from benchmarks.compare import driver, labels, lineup, programs, star, targets
from benchmarks.compare.cases import (
    AFTER_COMPUTING,
    IN_FLIGHT,
    NOTIFY,
    REGISTER,
    THREADS,
    TINY_READ,
)
from benchmarks.compare.worker import Worker
from meshrdma._cli.errors import CommandFailed


@pytest.fixture(autouse=True)
def _temporary_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "LOGS", tmp_path)


def test_a_pair_of_workers_completes_a_case():
    with driver.connected_pair(lineup.PAIRS[0], [TINY_READ]) as pair:
        assert pair.measure(TINY_READ, 0.001)[TINY_READ.name] > 0


def test_a_pair_of_workers_completes_the_cases_around_a_transfer():
    cases = [REGISTER, NOTIFY, IN_FLIGHT, AFTER_COMPUTING, THREADS[0]]
    with driver.connected_pair(lineup.PAIRS[0], cases) as pair:
        for case in cases:
            assert pair.measure(case, 0.001)[case.name] > 0


def test_a_star_reports_every_part_under_a_label():
    figures = star.measure(20)
    assert len(figures) == 4
    assert figures.keys() <= labels.METRICS.keys()
    assert min(figures.values()) > 0


def test_every_target_names_labelled_contenders_and_metrics():
    for target in targets.TARGETS:
        assert {target.contender, *target.baselines} <= labels.CONTENDERS.keys()
        assert {target.metric, target.baseline_metric or target.metric} <= labels.METRICS.keys()


def test_a_worker_that_fails_is_reported_with_its_log():
    with (
        pytest.raises(CommandFailed, match=r"(?s)exited with 1.*No module named .*unknown"),
        driver.start_worker(lineup.PAIRS[0], "agents") as worker,
    ):
        worker.call(Worker.run_mesh, "unknown", "")
