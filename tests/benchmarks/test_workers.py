"""The comparison's workers, which the driver calls through the product's `BaseChild`."""

import pytest

from benchmarks.compare import driver, lineup, programs
from benchmarks.compare.cases import TINY_READ
from benchmarks.compare.worker import Worker
from meshrdma._cli.errors import CommandFailed


@pytest.fixture(autouse=True)
def _temporary_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "LOGS", tmp_path)


def test_a_pair_of_workers_completes_a_case():
    with driver.connected_pair(lineup.PAIRS[0], [TINY_READ]) as pair:
        assert pair.measure(TINY_READ, 0.001)[TINY_READ.name] > 0


def test_a_worker_that_fails_is_reported_with_its_log():
    with (
        pytest.raises(CommandFailed, match=r"(?s)exited with 1.*No module named .*unknown"),
        driver.start_worker(lineup.PAIRS[0], "agents") as worker,
    ):
        worker.call(Worker.run_mesh, "unknown", "")
