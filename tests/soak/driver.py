"""Rounds of overlapping faults. After each, every pair must heal and every byte must be right."""

import collections
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.faults.control_plane import ControlPlane
from tests.faults.usage import Usage
from tests.soak import faults
from tests.soak.fleet import Seat
from tests.soak.payload import Violation
from tests.soak.rush import Rush
from tests.soak.served import WATCHED
from tests.support.waiting import DEADLINE

_LEASE = 2.0
_LONGEST_CALM = 0.2  # between two faults of one victim
_RUN_UP = 0.08
_WARM_UP_ROUNDS = 3
_SLACK = Usage(descriptors=8, threads=6, mappings=64, private_kib=24 * 1024)


class Soak(contextlib.ExitStack):
    """The seed fixes each victim's faults and each pair's batches, but not how they interleave."""

    def __init__(self, seed, size, transports):
        super().__init__()
        self.faults = collections.Counter()
        self.links = collections.Counter()
        self.usage = collections.defaultdict(list)
        self._rng = random.Random(seed)
        self._history = collections.deque(maxlen=60)
        self._control = self.enter_context(ControlPlane(_LEASE))
        path = self.enter_context(tempfile.NamedTemporaryFile()).name  # noqa: SIM115
        os.truncate(path, 8 * size)
        self._rush = Rush(path, size)
        self._seats = [
            Seat(self._control.url, path, index, size, transports) for index in range(size)
        ]
        for seat in self._seats:
            self.callback(seat.kill)

    def run(self, seconds, least_faults):
        """Until both have been reached. Returns what the traffic counted."""
        end = time.monotonic() + seconds
        for seat in self._seats:
            seat.start(self._rng)
            for _ in range(WATCHED * seat.is_long_lived):  # or watched memory would look leaked
                faults.reregister(seat, self._rng)
        self._await_healing()
        for number in itertools.count():
            self._inject(faults.plan_round(self._rng, number, self._seats, self._control))
            self._await_healing()
            self._take_stock()
            if time.monotonic() > end and self.faults.total() >= least_faults:
                break
        self._check_usage()
        counts = collections.Counter()
        for seat in self._seats:
            counts += seat.past_counts + seat.call("counts")
        with ThreadPoolExecutor(len(self._seats)) as pool:
            list(pool.map(lambda seat: seat.call("stop_traffic"), self._seats))
        for seat in self._seats:
            seat.call("shut_down")
        self._audit()
        return counts

    def explain(self):
        print("the last faults:", *self._history, sep="\n", file=sys.stderr)
        for seat in self._seats:
            with contextlib.suppress(Exception):
                print(f"\n{seat.alias}:\n{seat.call('describe')}", file=sys.stderr)

    def _inject(self, plan):
        with ThreadPoolExecutor(len(plan)) as pool:
            jobs = [
                pool.submit(self._torment, victim, its_faults, random.Random(self._rng.random()))
                for victim, its_faults in plan.items()
            ]
        for job in jobs:
            job.result()
        self.faults.update(fault.__name__ for each in plan.values() for fault in each)

    def _torment(self, victim, its_faults, rng):
        for fault in its_faults:
            time.sleep(rng.uniform(0, _LONGEST_CALM))
            if victim is not self._control:
                self._rush.begin(victim.index, 1.5 * _RUN_UP)
                time.sleep(_RUN_UP)
            now, name = time.time(), getattr(victim, "alias", "")
            self._history.append(
                f"{time.strftime('%X')}.{now % 1 * 1000:03.0f} {fault.__name__} {name}"
            )
            fault(victim, rng)

    def _await_healing(self):
        """Two more cycles for every pair, since the first may have begun before the last fault."""
        deadline = time.monotonic() + DEADLINE
        before = {seat: seat.call("cycles") for seat in self._seats}
        while stuck := [
            f"{seat.alias} to {peer}"
            for seat in self._seats
            for peer, cycles in seat.call("cycles").items()
            if cycles < before[seat][peer] + 2
        ]:
            if time.monotonic() > deadline:
                self._audit()
                raise Violation(f"not healed after {DEADLINE} s: {', '.join(stuck)}")
            time.sleep(0.05)
        self._audit()

    def _audit(self):
        if (code := self._control.exit_code) is not None:
            raise Violation(f"the control plane crashed: exit code {code}")
        for seat in self._seats:
            seat.call("audit")
            while seat.farewells:
                peer, token = seat.farewells.pop()
                if not next(it for it in self._seats if it.alias == peer).call("has_heard", token):
                    raise Violation(f"{seat.alias} exited, and lost a write to {peer} in silence")
                seat.past_counts["writes delivered at exit"] += 1

    def _take_stock(self):
        for seat in self._seats:
            self.links.update(filter(None, seat.call("transports")))
            if seat.is_long_lived:
                self.usage[seat.alias].append(Usage.of(seat.process.pid))

    def _check_usage(self):
        """The least of the last rounds against the most of the first, so that a blip is no leak."""
        for alias, samples in self.usage.items():
            count = min(_WARM_UP_ROUNDS, max(len(samples) // 2, 1))
            early = Usage(*map(max, zip(*samples[:count], strict=True)))
            late = Usage(*map(min, zip(*samples[-count:], strict=True)))
            if growth := late.growth_over(early, _SLACK):
                raise Violation(f"{alias} leaks: {', '.join(growth)}")
