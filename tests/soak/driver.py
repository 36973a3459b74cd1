"""Runs rounds of overlapping faults. After each, all links must heal and all bytes be right."""

import collections
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tests.faults.control_plane import ControlPlane
from tests.faults.usage import Usage
from tests.soak import faults
from tests.soak.burst import Burst
from tests.soak.fleet import Node
from tests.soak.payload import Violation
from tests.soak.served import WATCHED
from tests.support.waiting import DEADLINE

_LEASE = 2.0
_LONGEST_PAUSE = 0.2  # between two faults of one victim
_BURST_LEAD = 0.08  # how long before a fault its burst of traffic begins
_WARM_UP_ROUNDS = 3
_SLACK = Usage(descriptors=8, threads=6, mappings=64, private_kib=24 * 1024)


class Soak(contextlib.ExitStack):
    """One soak test.

    The seed fixes each victim's faults and each pair's batches, but not how they interleave.
    """

    def __init__(self, seed, size, transports, encrypts):
        super().__init__()
        self._encrypts = encrypts
        if encrypts:  # The agents' processes inherit this.
            self.enter_context(mock.patch.dict(os.environ, MESHRDMA_ENCRYPT="1"))
        self.faults = collections.Counter()
        self.links = collections.Counter()
        self.usage = collections.defaultdict(list)
        self._rng = random.Random(seed)
        self._history = collections.deque(maxlen=60)
        self._control = self.enter_context(ControlPlane(_LEASE))
        path = self.enter_context(tempfile.NamedTemporaryFile()).name  # noqa: SIM115
        os.truncate(path, 8 * size)
        self._burst = Burst(path, size)
        self._nodes = [
            Node(self._control.url, path, index, size, transports) for index in range(size)
        ]
        for node in self._nodes:
            self.callback(node.kill)

    def run(self, seconds, least_faults):
        """Run for at least that long and that many faults. Returns what the traffic counted."""
        end = time.monotonic() + seconds
        for node in self._nodes:
            node.start(self._rng)
            # Fill the queue of retired memory now, or its growth would look like a leak.
            for _ in range(WATCHED * node.is_long_lived):
                faults.reregister(node, self._rng)
        self._await_healing()
        for number in itertools.count():
            self._inject(faults.schedule_round(self._rng, number, self._nodes, self._control))
            self._await_healing()
            self._sample_usage()
            if time.monotonic() > end and self.faults.total() >= least_faults:
                break
        self._check_usage()
        counts = collections.Counter()
        for node in self._nodes:
            counts += node.past_counts + node.call("counts")
        with ThreadPoolExecutor(len(self._nodes)) as pool:
            list(pool.map(lambda node: node.call("stop_sending"), self._nodes))
            list(pool.map(lambda node: node.call("stop_traffic"), self._nodes))
        for node in self._nodes:
            node.call("shut_down")
        self._audit()
        return counts

    def explain(self):
        print("the last faults:", *self._history, sep="\n", file=sys.stderr)
        for node in self._nodes:
            with contextlib.suppress(Exception):
                print(f"\n{node.alias}:\n{node.call('describe')}", file=sys.stderr)

    def _inject(self, schedule):
        with ThreadPoolExecutor(len(schedule)) as pool:
            jobs = [
                pool.submit(
                    self._inject_into, victim, its_faults, random.Random(self._rng.random())
                )
                for victim, its_faults in schedule.items()
            ]
        for job in jobs:
            job.result()
        self.faults.update(fault.__name__ for each in schedule.values() for fault in each)

    def _inject_into(self, victim, its_faults, rng):
        for fault in its_faults:
            time.sleep(rng.uniform(0, _LONGEST_PAUSE))
            if victim is not self._control:
                self._burst.begin(victim.index, 1.5 * _BURST_LEAD)
                time.sleep(_BURST_LEAD)
            now, name = time.time(), getattr(victim, "alias", "")
            self._history.append(
                f"{time.strftime('%X')}.{now % 1 * 1000:03.0f} {fault.__name__} {name}"
            )
            fault(victim, rng)

    def _await_healing(self):
        """Wait for two more cycles of each pair, as the first may predate the last fault."""
        deadline = time.monotonic() + DEADLINE
        before = {node: node.call("cycles") for node in self._nodes}
        while stuck := [
            f"{node.alias} to {peer}"
            for node in self._nodes
            for peer, cycles in node.call("cycles").items()
            if cycles < before[node][peer] + 2
        ]:
            if time.monotonic() > deadline:
                self._audit()
                raise Violation(f"not healed after {DEADLINE} s: {', '.join(stuck)}")
            time.sleep(0.05)
        self._audit()

    def _audit(self):
        if (code := self._control.exit_code) is not None:
            raise Violation(f"the control plane crashed: exit code {code}")
        for node in self._nodes:
            node.call("audit")
            while node.final_writes:
                peer, token = node.final_writes.pop()
                if not next(it for it in self._nodes if it.alias == peer).call(
                    "has_final_write", token
                ):
                    raise Violation(f"{node.alias} exited, and lost a write to {peer} in silence")
                node.past_counts["writes delivered at exit"] += 1

    def _sample_usage(self):
        for node in self._nodes:
            for transport, encryption in node.call("links"):
                if self._encrypts and transport == "tcp" and encryption != "all":
                    raise Violation(f"a tcp link of {node.alias} is not encrypted")
                self.links[transport if encryption == "none" else f"encrypted {transport}"] += 1
            if node.is_long_lived:
                self.usage[node.alias].append(Usage.of(node.process.pid))

    def _check_usage(self):
        """Compare the least of the last rounds with the most of the first, to ignore spikes."""
        for alias, samples in self.usage.items():
            count = min(_WARM_UP_ROUNDS, max(len(samples) // 2, 1))
            early = Usage(*map(max, zip(*samples[:count], strict=True)))
            late = Usage(*map(min, zip(*samples[-count:], strict=True)))
            if growth := late.growth_over(early, _SLACK):
                raise Violation(f"{alias} leaks: {', '.join(growth)}")
