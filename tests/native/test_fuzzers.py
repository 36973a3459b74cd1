"""libFuzzer on everything in C that reads a peer's bytes. `make fuzz` runs it for longer."""

import os
import re
import struct

import pytest

from tests.native.building import ROOT, link_program, run_checked

SECONDS = int(os.environ.get("MESHRDMA_FUZZ_SECONDS", "3"))


def _request(op, region):
    return struct.pack("<IIQQQiIH", op, 1, 2**64 - 1, region, 70, -9, 5, 2) + (
        b"ten  bytes" if op == 2 else b""
    )


# Well-formed input, from which a few seconds of mutation reach the deep states.
SEEDS = {
    "fuzz_stream": [
        b"\x03\x05" + b"".join(_request(op, region) for op in (1, 2) for region in (1, 2, 3, 4)),
        b"\x02\x05" + bytes(400),
        b"\x04\x06",  # a padded reply, and a padded request, each cut within its padding
        b"\x05\x06",
    ],
    "fuzz_control": [b"\x02" + struct.pack("<II", 5, 4) + b"body" + struct.pack("<II", 1, 0)],
    "fuzz_control_ring": [struct.pack("<BxHI", 0, 60000, 0) * 2 + struct.pack("<BxHI", 1, 0, 0)],
    "fuzz_am": [
        b"".join(bytes([action, kind, 0, 4, 36]) for kind in range(5) for action in (3, 0, 4, 1, 5))
    ],
    "fuzz_lease": [
        bytes([0, 1, 1, 0, 0, 2, 1, 1, 2, 0, 0, 0, 3, 0, 0, 0, 0, 1, 2, 0, 3, 0, 0, 9]),
        bytes([4, 0, 1, 1, 4, 0, 0, 0, 5, 0, 0, 1, 1, 2, 1, 0, 1, 1, 1, 0, 1, 1, 0, 0, 6, 0, 0, 2]),
    ],
    "fuzz_ring": [struct.pack("<BBHI", 0, 0, 40000, 9) * 2 + struct.pack("<BBHI", 1, 1, 60000, 5)],
    "fuzz_non_temporal": [bytes([8, 200, 3, 5, 0, 7, 33, 64, 128, 255, 0, 0, 1])],
}


@pytest.mark.timeout(SECONDS + 180)
@pytest.mark.parametrize("name", SEEDS)
def test_no_input_crashes_leaks_or_touches_a_forbidden_byte(name, asan_objects, tmp_path):
    program = link_program(name, asan_objects, "fuzzer,address,undefined")
    for index, seed in enumerate(SEEDS[name]):
        (tmp_path / f"seed-{index}").write_bytes(seed)
    findings = ROOT / "build" / "fuzz"
    findings.mkdir(parents=True, exist_ok=True)
    options = [f"-max_total_time={SECONDS}", f"-artifact_prefix={findings}/{name}-", "-timeout=40"]
    # The workarounds for particular processors are fuzzed on every machine.
    output = run_checked(
        [program, *options, tmp_path], timeout=SECONDS + 100, MESHRDMA_CPU_QUIRKS="1"
    )
    assert int(re.search(r"Done (\d+) runs", output)[1]) > 10 * len(SEEDS[name])
