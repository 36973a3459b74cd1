"""perftest can exit with success and print a figure that is no measurement."""

import os
import sys

import pytest

from benchmarks.compare import programs
from benchmarks.compare.cases import MIB_READ, TINY_READ
from benchmarks.compare.contenders import perftest
from meshrdma._cli.errors import CommandFailed

STAND_IN = """\
#!{python}
import socket, sys

options = dict(word[2:].split("=") for word in sys.argv if "=" in word)
address = ("127.0.0.1", int(options["port"]))
if sys.argv[-1] == "127.0.0.1":
    socket.create_connection(address, timeout=30).close()
    print(options["size"], options["iters"], {figures!r})
else:
    with socket.create_server(address) as server:
        server.settimeout(30)
        server.accept()
"""


@pytest.fixture
def printing(tmp_path, monkeypatch):
    """Put programs on PATH that connect as perftest's do, and print the given figures."""
    monkeypatch.setattr(programs, "LOGS", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(figures):
        for name in ("ib_read_bw", "ib_read_lat"):
            (tmp_path / name).write_text(STAND_IN.format(python=sys.executable, figures=figures))
            (tmp_path / name).chmod(0o755)

    return install


def test_figures_become_seconds(printing):
    printing("0.00 50.00 0.000050")
    assert perftest.measure(MIB_READ) == pytest.approx({MIB_READ.name: 0.02})
    printing("1 9 2 3 0.00 7 8")
    expected = {TINY_READ.name: 2e-6, f"{TINY_READ.name}-p99": 7e-6}
    assert perftest.measure(TINY_READ) == pytest.approx(expected)


@pytest.mark.parametrize("figure", ["0.00", "inf", "-nan"])
@pytest.mark.parametrize(
    ("case", "row"),
    [(MIB_READ, "1 {} 1"), (TINY_READ, "1 9 {} 3 1 7 8"), (TINY_READ, "1 9 2 3 1 {} 8")],
    ids=["bandwidth", "median", "p99"],
)
def test_an_impossible_figure_is_refused_with_the_output(printing, case, row, figure):
    printing(row.format(figure))
    with pytest.raises(CommandFailed, match="impossible figure") as caught:
        perftest.measure(case)
    assert row.format(figure) in str(caught.value)
