"""A real interpreter may exit without calling `shutdown()`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.faults.pair import PROMPTLY, SIZE, TIMEOUT, Pair, all_unavailable, errors_of, within
from tests.support.waiting import DEADLINE, IN_LAB, eventually

_ENDINGS = ["child-first"] if IN_LAB else ["plain", "waiting-thread", "child-first"]


def start(mesh, program, ending, **options):
    options |= {"scope": mesh.scope, "transports": [mesh.transport]}
    if IN_LAB:
        options["device"] = "rxe1"
    process = subprocess.Popen(
        [sys.executable, Path(__file__).with_name(program), mesh.url, json.dumps(options), ending],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    mesh.enter_context(process)
    mesh.callback(process.kill)
    return process


@pytest.mark.parametrize("ending", _ENDINGS)
def test_exiting_with_transfers_in_flight_is_clean_and_silent(mesh, ending):
    stayer = mesh.agent("stayer")
    stayer.register_tensor("data", np.ones(SIZE, np.uint8))
    leaver = start(mesh, "leaver.py", ending)
    assert leaver.stdout.readline() == "ready\n", leaver.communicate(timeout=DEADLINE)
    pair = Pair(stayer, "leaver")
    transfers = [pair.endless("read"), pair.endless("write")]
    pair.await_progress()

    with within(2 * PROMPTLY):
        assert leaver.communicate(timeout=DEADLINE) == ("", "")
        assert all_unavailable(errors_of(transfers))
    assert leaver.returncode == 0
    eventually(lambda: stayer.list_agents() == ["stayer"], "its goodbye", PROMPTLY)


@pytest.mark.parametrize("ending", ["plain", "child", "late-child"])
def test_a_normal_exit_first_delivers_what_was_submitted(mesh, ending):
    stayer, late, data = mesh.agent("stayer"), mesh.agent("late"), np.zeros(8 * SIZE, np.uint8)
    stayer.register_tensor("data", data)
    sender = start(mesh, "sender.py", ending)
    assert stayer.next_notification().wait(DEADLINE) == ("sender", b"written")
    assert stayer.recv("sender", message := np.zeros(2**21, np.uint8)).wait(DEADLINE) == 2**21
    assert sender.communicate(timeout=DEADLINE) == ("", "")
    assert data.all()
    assert (message == 7).all()
    assert late.poll_notifications() == [("sender", b"hello")]


@pytest.mark.parametrize(("ending", "timeout"), [("plain", TIMEOUT), ("crash", 10 * DEADLINE)])
def test_what_an_exit_cannot_deliver_is_printed_with_the_peer_and_the_count(mesh, ending, timeout):
    mesh.agent("stayer").register_tensor("data", np.zeros(8, np.uint8))
    _, printed = start(mesh, "sender.py", ending, timeout=timeout).communicate(timeout=DEADLINE)
    assert "1 to peer 'late'" in printed
    assert re.search("[12] to peer 'stayer'", printed)
