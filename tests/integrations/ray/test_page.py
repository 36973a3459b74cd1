"""Runs the sample of docs/ray.md, and the example that it names."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.pages import samples


@pytest.mark.timeout(300)
def test_the_sample_prints_what_it_says():
    (program,) = samples("ray")
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert program.rsplit("# ", 1)[1] in done.stdout


@pytest.mark.timeout(300)
def test_actors_compute_the_gradients_of_one_process():
    example = Path(__file__).parents[3] / "examples/ray_gradients.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("verified 4 gradients") == 3
