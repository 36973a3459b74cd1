"""Defines the faults. A victim has one at a time, and each undoes itself before it returns."""

import tempfile
import time

from tests.soak.fleet import LONG_LIVED
from tests.soak.member import TIMEOUT, alias_of
from tests.soak.notifications import FINAL_WRITE


def kill(node, rng):
    node.call("audit")
    node.past_counts += node.call("counts")
    if rng.random() < 0.2:
        node.process.freeze()
    time.sleep(rng.uniform(0, 0.05))
    node.kill()
    time.sleep(rng.choice([0, 0, 0.3]))
    node.start(rng)


def leave(node, rng):
    """Shut down in an orderly way under the peers' traffic, and then start a new run."""
    node.call("stop_traffic")
    node.past_counts += node.call("counts")
    node.call("shut_down")
    time.sleep(0.05)
    node.call("audit")
    node.kill()
    node.start(rng)


def exit_without_waiting(node, rng):
    """Each long-lived peer must get a last write, or be named in what the exit prints."""
    node.call("stop_traffic")
    node.call("audit")
    node.past_counts += node.call("counts")
    token, peers = FINAL_WRITE + rng.randbytes(8), list(map(alias_of, range(LONG_LIVED)))
    with tempfile.NamedTemporaryFile("r") as output:
        peers = node.call("submit_final_writes", peers, token, output.name)
        node.let_exit()
        printed = output.read()
    node.final_writes += [(peer, token) for peer in peers if f"to peer {peer!r}" not in printed]
    node.start(rng)


def short_freeze(victim, rng):
    _freeze(victim.process, rng.uniform(0, 0.5) * TIMEOUT)


def long_freeze(victim, rng):
    _freeze(victim.process, rng.uniform(0.9, 2.5) * TIMEOUT)


def reregister(node, rng):
    node.call("reregister", rng.choice([0, 0, 0.05]), *node.next_region(rng))


def disconnect(node, rng):
    # A new run of a peer is not refused, so only a long-lived peer is sure to stay disconnected.
    peer = rng.choice([index for index in range(node.size) if index != node.index])
    node.call("disconnect", peer, rng.uniform(0, 0.2), peer < LONG_LIVED)


def cancel(node, rng):
    node.call("arm", "cancel", rng.randint(1, 8))


def cancel_task(node, rng):
    node.call("arm", "cancel_task", rng.randint(1, 8))


def deadline(node, rng):
    node.call("arm", "deadline", rng.randint(1, 8))


def free(node, rng):
    node.call("arm", "free", rng.randint(1, 4))


def resize(node, rng):
    node.call("arm", "resize", rng.randint(1, 4))


def fork(node, rng):
    node.call("fork", rng.uniform(0, 0.2))


def control_plane_freeze(control, rng):
    _freeze(control, rng.uniform(0.1, 3) * TIMEOUT)


def control_plane_restart(control, rng):
    _restart(control, rng, keep_store=True)


def control_plane_wipe(control, rng):
    _restart(control, rng, keep_store=False)


def _freeze(process, seconds):
    process.freeze()
    try:
        time.sleep(seconds)
    finally:
        process.thaw()


def _restart(control, rng, keep_store):
    control.kill()
    time.sleep(rng.uniform(0, TIMEOUT))
    control.start(keep_store=keep_store)


_AGENT_FAULTS = {
    kill: 4,
    leave: 1,
    exit_without_waiting: 1,
    short_freeze: 3,
    long_freeze: 1,
    reregister: 5,
    disconnect: 4,
    cancel: 3,
    cancel_task: 3,
    deadline: 3,
    free: 2,
    resize: 2,
    fork: 2,
}
_CONTROL_PLANE_FAULTS = [control_plane_freeze, control_plane_restart, control_plane_wipe]
_AGENT_FAULTS_PER_ROUND = 48


def schedule_round(rng, number, nodes, control):
    """Return each victim's faults, in order. Different victims get theirs concurrently."""
    schedule = {node: [] for node in nodes}
    schedule[control] = [_CONTROL_PLANE_FAULTS[number % len(_CONTROL_PLANE_FAULTS)]]
    restartable = [node for node in nodes if not node.is_long_lived]
    for fault in rng.choices(
        list(_AGENT_FAULTS), list(_AGENT_FAULTS.values()), k=_AGENT_FAULTS_PER_ROUND
    ):
        schedule[
            rng.choice(restartable if fault in (kill, leave, exit_without_waiting) else nodes)
        ].append(fault)
    return schedule
