"""Runs one agent and its traffic, inside the agent's own process."""

import collections
import faulthandler
import functools
import importlib
import logging
import os
import signal
import sys
import threading
import time
import traceback

import meshrdma
from tests.soak.burst import Burst
from tests.soak.lent import Lender
from tests.soak.messages import Receiver
from tests.soak.notifications import NotificationChecker
from tests.soak.payload import Violation, expect
from tests.soak.served import ServedRegion, until_peers_are_quiesced
from tests.soak.traffic import Traffic
from tests.support.waiting import DEADLINE, IN_LAB, eventually

TIMEOUT = 1.0


def alias_of(index):
    return f"agent-{index}"


class _Log(logging.Handler):
    """Keeps the latest records, to explain a finding. An ERROR record is itself a finding."""

    def __init__(self, findings):
        super().__init__()
        self.latest = collections.deque(maxlen=30)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._findings = findings

    def emit(self, record):
        self.latest.append(self.format(record))
        if record.levelno >= logging.ERROR:
            self._findings.append(f"logged {self.latest[-1]}")


def _stop(threads):
    for thread in threads:
        thread.stopping.set()
    eventually(lambda: not any(map(threading.Thread.is_alive, threads)), "traffic's end")


class Member:
    def __init__(self, url, burst_path, index, size, transports, seed, key, shared):
        faulthandler.enable()
        if index == 0 and not IN_LAB:  # This agent never restarts, so torch is imported only once.
            importlib.import_module("torch").set_num_threads(1)
        self._findings = []
        self._log = _Log(self._findings)
        logging.getLogger().addHandler(self._log)
        logging.getLogger("meshrdma").setLevel(logging.DEBUG)
        threading.excepthook = lambda hook: self._report("a thread died", hook.exc_value)
        sys.unraisablehook = lambda hook: self._report("unraisable", hook.exc_value)

        self._agent = _join(url, alias_of(index), transports, replace=bool(seed % 2))
        self._served = ServedRegion(self._agent, size)
        self._served.register(key, shared)
        self._checker = NotificationChecker()
        self._is_shut_down = False
        burst = Burst(burst_path, size)
        self._traffic = [
            Traffic(
                self._agent,
                index,
                alias_of(peer),
                [seed, peer],
                functools.partial(burst.is_on, index, peer),
                self._report,
            )
            for peer in range(size)
            if peer != index
        ]
        receivers = [
            Receiver(self._agent, each.peer, [seed, size + turn], self._report)
            for turn, each in enumerate(self._traffic)
        ]
        self._threads = [*self._traffic, *receivers, Lender(self._agent, seed, self._report)]
        for thread in self._threads:
            thread.start()

    def reregister(self, pause, key, shared):
        self._served.unregister()
        time.sleep(pause)
        self._served.register(key, shared)

    def disconnect(self, peer, pause, must_stay_out):
        until_peers_are_quiesced(self._agent.disconnect, alias_of(peer))
        before = self._served.slot(peer).copy()
        time.sleep(pause)
        if must_stay_out:
            expect(self._served.slot(peer), before, f"the slot of {peer}, which was disconnected")
        self._agent.connect_to(alias_of(peer))

    def arm(self, fault, count):
        for traffic in self._traffic:
            traffic.due[fault] = count

    def fork(self, linger):
        if not (pid := os.fork()):
            code = 1
            try:
                signal.alarm(DEADLINE // 2)
                self._agent.list_mem_keys()
            except meshrdma.MeshError:
                time.sleep(linger)
                self._agent.shutdown()
                code = 0
            finally:
                os._exit(code)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            raise Violation(f"a forked child ended with {code}")

    def stop_sending(self):
        """The receivers go on, since a peer's large message may be waiting for one."""
        _stop(self._traffic)

    def stop_traffic(self):
        _stop(self._traffic)
        _stop(self._threads)

    def submit_final_writes(self, peers, token, path):
        """Returns the peers that a write is under way to. What the exit prints goes to `path`."""
        sys.stderr = open(path, "w", buffering=1)  # noqa: SIM115
        return [
            it.peer for it in self._traffic if it.peer in peers and it.submit_final_write(token)
        ]

    def has_final_write(self, token):
        self.audit()
        return token in self._checker.final_writes

    def shut_down(self):
        self._is_shut_down = True
        try:
            self._agent.shutdown()
        except meshrdma.PeerUnavailable:
            return  # A peer is frozen in mid-copy, so it may still touch the memory.
        except meshrdma.DeliveryError as error:
            raise Violation("every transfer had been waited for") from error
        self._served.retire()

    def audit(self):
        self._served.audit()
        for traffic in self._traffic:
            traffic.dropped.audit()
        if not self._is_shut_down:
            self._checker.check(self._agent.poll_notifications())
        if self._findings:
            raise Violation("\n".join(self._findings))

    def cycles(self):
        return {traffic.peer: traffic.cycles for traffic in self._traffic}

    def counts(self):
        return sum(
            (collections.Counter(dict(t.counts)) for t in self._threads), collections.Counter()
        )

    def links(self):
        """Return the transport and the encryption of each link that is up."""
        connections = [each[peer] for peer, each in self._agent.get_connections().items()]
        return [link for it in connections if all(link := (it.transport, it.encryption))]

    def describe(self):
        with self._log.lock:
            lines = list(self._log.latest)
        lines += [f"to {each.peer}, last: {each.last_error}" for each in self._traffic]
        return "\n".join(lines)

    def _report(self, where, error):
        trace = "".join(traceback.format_exception(error))
        self._findings.append(f"at {time.strftime('%X')}, {where}: {trace}")


def _join(url, alias, transports, replace):
    """Keep trying, as the control plane may be down or may not have seen the previous run end."""
    deadline = time.monotonic() + DEADLINE
    while True:
        try:
            return meshrdma.start_peer_agent(
                url, alias, transports=transports, timeout=TIMEOUT, replace=replace
            )
        except (meshrdma.ControlPlaneError, meshrdma.AliasInUse):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
