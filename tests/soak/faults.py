"""The faults. Each has its victim to itself, and undoes itself before it returns."""

import tempfile
import time

from tests.soak.fleet import LONG_LIVED
from tests.soak.member import TIMEOUT, alias_of
from tests.soak.notices import FAREWELL


def kill(seat, rng):
    seat.call("audit")
    seat.past_counts += seat.call("counts")
    if rng.random() < 0.2:
        seat.process.freeze()
    time.sleep(rng.uniform(0, 0.05))
    seat.kill()
    time.sleep(rng.choice([0, 0, 0.3]))
    seat.start(rng)


def leave(seat, rng):
    """An orderly shutdown under the peers' traffic, and then a new run."""
    seat.call("stop_traffic")
    seat.past_counts += seat.call("counts")
    seat.call("shut_down")
    time.sleep(0.05)
    seat.call("audit")
    seat.kill()
    seat.start(rng)


def exit_without_waiting(seat, rng):
    """Each long-lived peer must get a last write, or be named in what the exit prints."""
    seat.call("stop_traffic")
    seat.call("audit")
    seat.past_counts += seat.call("counts")
    token, peers = FAREWELL + rng.randbytes(8), list(map(alias_of, range(LONG_LIVED)))
    with tempfile.NamedTemporaryFile("r") as output:
        peers = seat.call("say_farewell", peers, token, output.name)
        seat.let_exit()
        printed = output.read()
    seat.farewells += [(peer, token) for peer in peers if f"to peer {peer!r}" not in printed]
    seat.start(rng)


def short_freeze(victim, rng):
    _freeze(victim.process, rng.uniform(0, 0.5) * TIMEOUT)


def long_freeze(victim, rng):
    _freeze(victim.process, rng.uniform(0.9, 2.5) * TIMEOUT)


def reregister(seat, rng):
    seat.call("reregister", rng.choice([0, 0, 0.05]), *seat.next_region(rng))


def disconnect(seat, rng):
    # A new run of a peer is not refused, so only a long-lived one must stay out.
    peer = rng.choice([index for index in range(seat.size) if index != seat.index])
    seat.call("disconnect", peer, rng.uniform(0, 0.2), peer < LONG_LIVED)


def cancel(seat, rng):
    seat.call("strike", "cancel", rng.randint(1, 8))


def cancel_task(seat, rng):
    seat.call("strike", "cancel_task", rng.randint(1, 8))


def deadline(seat, rng):
    seat.call("strike", "deadline", rng.randint(1, 8))


def free(seat, rng):
    seat.call("strike", "free", rng.randint(1, 4))


def resize(seat, rng):
    seat.call("strike", "resize", rng.randint(1, 4))


def fork(seat, rng):
    seat.call("fork", rng.uniform(0, 0.2))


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


_OF_AGENTS = {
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
_OF_THE_CONTROL_PLANE = [control_plane_freeze, control_plane_restart, control_plane_wipe]
_AGENT_FAULTS_PER_ROUND = 48


def plan_round(rng, number, seats, control):
    """Each victim's faults, in order. The victims suffer theirs side by side."""
    plan = {seat: [] for seat in seats}
    plan[control] = [_OF_THE_CONTROL_PLANE[number % len(_OF_THE_CONTROL_PLANE)]]
    mortal = [seat for seat in seats if not seat.is_long_lived]
    for fault in rng.choices(
        list(_OF_AGENTS), list(_OF_AGENTS.values()), k=_AGENT_FAULTS_PER_ROUND
    ):
        plan[rng.choice(mortal if fault in (kill, leave, exit_without_waiting) else seats)].append(
            fault
        )
    return plan
