"""Runs the sample of docs/ray.md as a program."""

import subprocess
import sys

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
