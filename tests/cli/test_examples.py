"""Runs the programs in examples/, apart from those that tests/integrations runs."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import run
from tests.faults.network import Network

_EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("script", "verdicts"), [("two_peers.py", 1), ("mesh.py", 4)])
def test_example(script, verdicts):
    done = run(sys.executable, _EXAMPLES / script)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("verified") == verdicts


@pytest.mark.timeout(900)
def test_a_handed_over_kv_cache_generates_the_tokens_of_one_process():
    done = run(sys.executable, _EXAMPLES / "kv_handoff.py", timeout=800)  # it may download 350 MB
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("released blocks") == 3
    assert "verified: 36 tokens equal those of one process" in done.stdout


def run_offline(script):
    """Run it on a host that has only loopback, since torchrun listens on every address."""
    command = [sys.executable, str(_EXAMPLES / script)]
    with Network() as network:
        done = network.bare_host().run(
            lambda it: subprocess.run(command, capture_output=True, text=True, timeout=280),
            timeout=290,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(300)
def test_readers_of_a_sharded_trainer_match_its_logits():
    output = run_offline("weight_sync.py")
    verdicts = set(re.findall(r"(\S+) verified version (\d)", output))
    assert verdicts == {*itertools.product(["reader-0", "reader-1"], "123"), ("late", "3")}
    assert re.search(r"late verified .*'reader-", output)


@pytest.mark.timeout(600)
@pytest.mark.thorough
def test_federated_averaging_equals_one_process_though_a_worker_is_killed():
    done = run(sys.executable, _EXAMPLES / "federated.py", "--tiny", timeout=580)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"'attempt': (\d)", done.stdout) == ["1", "1", "2", "1", "1", "1"]
    assert "parameters equal those of one process" in done.stdout


def test_a_sweep_runs_each_trial_once_though_its_driver_restarts():
    done = run(sys.executable, _EXAMPLES / "sweep.py")
    assert (done.returncode, done.stderr) == (0, "")
    trials = re.findall(r"runs (\S+)", done.stdout)
    assert len(trials) == len(set(trials)) == 7
    assert "verified 6 trials; trial-diverges is cancelled" in done.stdout
    assert done.stdout.count("'resident_bytes'") == done.stdout.count("was drained") == 2
