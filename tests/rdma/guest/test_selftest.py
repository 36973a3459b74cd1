"""`meshrdma selftest` passes on soft-RoCE, and names the rail that has a fault."""

import json

import pytest

from meshrdma._cli.selftest import checks
from tests.cli import gpus
from tests.cli.support import MESHRDMA, run
from tests.rdma import building
from tests.rdma.guest.network import FIRST

EVERY_CHECK = [check.__name__ for check in checks.ALL]

pytestmark = pytest.mark.timeout(600)


def selftest(*only, **variables):
    settings = [f"{name}={value}" for name, value in variables.items()]
    options = ["--quick", "--json", "--timeout=60", *(f"--only={text}" for text in only)]
    done = run("env", *settings, *MESHRDMA, "selftest", *options, timeout=600)
    assert done.stdout, done.stderr
    return done, json.loads(done.stdout)["rows"]


def test_a_wrong_byte_fails_its_rail_and_no_other():
    done, (good, bad) = selftest(
        "rxe0 to rxe1",
        "rxe2 to rxe3",
        LD_PRELOAD=building.library("wrong_byte"),
        WRONG_BYTE_DEVICE="rxe2",
    )
    assert (good["link"], good["passed"]) == ("rdma rxe0 to rxe1", EVERY_CHECK)
    assert good["nominal_bytes_per_second"] > 0
    assert {"small", "strided"} <= set(bad["passed"])
    # The byte that was left out may be right by chance, but hardly in both checks.
    assert any("bytes are wrong" in bad["failures"].get(name, "") for name in ("read", "write"))
    assert done.returncode == 1
    assert done.stderr.endswith("the self-test failed on rdma rxe2 to rxe3 (host to host)\n")


@pytest.mark.slow_in_guest
def test_a_cable_that_drops_everything_fails_its_rail_and_no_other(network):
    network.lose(FIRST, 100)
    done, (bad, good) = selftest("rxe0 to rxe1", "rxe2 to rxe3")
    assert (bad["link"], list(bad["failures"])) == ("rdma rxe0 to rxe1", ["link"])
    assert good["passed"] == EVERY_CHECK
    assert done.returncode == 1


@pytest.mark.slow_in_guest
def test_every_rail_passes_with_host_and_gpu_memory(tmp_path):
    done, rows = selftest("rdma", **gpus.variables(tmp_path))
    assert done.returncode == 0, done.stdout
    rails = {tuple(rail) for row in rows if row["link"] != "rdma" for rail in row["rails"]}
    assert rails == {("rxe0", "rxe1"), ("rxe2", "rxe3"), *((f"rxe{n}",) * 2 for n in range(4))}
    assert any(row["local_memory"] == "cuda:0" and row["passed"] == EVERY_CHECK for row in rows)
    # Of the stand-in's devices, the third cannot order a NIC's writes.
    paths = {row["local_memory"]: row["paths"] for row in rows if row["remote_memory"] == "cuda:0"}
    assert (paths["cuda:0"], paths["cuda:2"]) == (["dma-buf"], ["staged"])
