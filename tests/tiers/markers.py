"""Gives each test its markers, by which the tiers select. pyproject.toml says what each means."""

import functools
from pathlib import Path

TESTS = Path(__file__).parents[1]

# Each marker applies to these folders and files of tests/.
PATHS = {
    "conformance": ["conformance"],
    "cuda": ["cuda/suite"],
    "download": ["cli/test_examples.py", "release/test_install.py"],
    "old_driver": [
        "cuda/suite/test_paths.py",
    ],
    "rdma": ["rdma"],
    "slow": [
        "benchmarks",
        "cli/test_bench.py",
        "cli/test_demo.py",
        "cli/test_doctor.py",
        "conformance/test_growth.py",
        "conformance/test_progress.py",
        "conformance/test_reentry.py",
        "encryption",
        "faults",
        "fleet",
        "operations",
        "soak",
        "weights/test_chaos.py",
        "weights/test_modules.py",
        "weights/test_resharding.py",
        "weights/test_spreading.py",
    ],
    "slow_in_guest": [
        "conformance/test_join.py",
        "conformance/test_weights.py",
        "faults/test_control_plane.py",
        "faults/test_exit.py",
        "faults/test_freeze.py",
        "faults/test_leaks.py",
        "rdma/guest/test_doctor.py",
        "rdma/guest/test_staging.py",
    ],
    "slow_in_cuda_guest": [
        "conformance/test_batches.py",
        "conformance/test_concurrency.py",
        "conformance/test_delivery.py",
        "conformance/test_departures.py",
        "conformance/test_dialogues.py",
        "conformance/test_direct.py",
        "conformance/test_leases.py",
        "conformance/test_messaging.py",
        "conformance/test_overlap.py",
        "conformance/test_progress.py",
        "conformance/test_ranges.py",
        "conformance/test_reentry.py",
        "conformance/test_refusals.py",
        "conformance/test_remote_tensors.py",
        "conformance/test_staying_put.py",
        "conformance/test_transfer.py",
        "cuda/suite/test_stand_in.py",
        "cuda/suite/test_streams.py",
    ],
    "system": [
        "benchmarks/test_namespaces.py",
        "control/test_etcd.py",
        "faults/test_direct_hosts.py",
        "faults/test_isolation.py",
        "faults/test_network.py",
        "fleet/test_status_page.py",
        "fleet/test_survival.py",
        "native",
        "operations",
        "release/test_aarch64.py",
    ],
}

# Each marker also applies to the cases that have one of these words in their id. The fixture
# `torch` counts as such a word.
CASES = {
    "encrypted": {"encrypted"},
    "rdma": {"rdma"},
    "slow": {"encrypted", "mapped", "ring"},
    "slow_in_guest": {"torch"},  # Importing it takes over half a minute there.
    "system": {"etcd"},
}


def of(item):
    words = set(item.callspec.id.split("-")) if hasattr(item, "callspec") else set()
    words |= {"torch"} & set(item.fixturenames)
    return _of_file(item.path) | {marker for marker, wanted in CASES.items() if words & wanted}


@functools.cache
def _of_file(file):
    return {
        marker
        for marker, paths in PATHS.items()
        if any(file.is_relative_to(TESTS / path) for path in paths)
    }
