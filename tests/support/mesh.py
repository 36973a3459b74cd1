"""Starts the agents of one test, in this process and in others, in a scope of their own."""

import contextlib
import os
import secrets

import numpy as np

import meshrdma
from tests.support.process import Process
from tests.support.waiting import DEADLINE, IN_LAB


def on_host(size):
    return np.frombuffer(bytearray(size), np.uint8)


allocate_bytes = on_host  # tests/cuda/disguise.py replaces it


def random_bytes(size, seed):
    array = allocate_bytes(size)
    array[:] = np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)
    return array


def start_agent(url, alias, options):
    """Start a direct agent if `url` is None."""
    if url is None:
        return meshrdma.start_direct_agent(alias, **options)
    return meshrdma.start_peer_agent(url, alias, **options)


class Target(Process):
    """A process with `it.agent`, and `it.tensors` by name."""

    def start(self, url, alias, options):
        def start(it):
            it.agent = start_agent(url, alias, options)
            it.tensors = {}
            return it.agent.alias

        self.alias = self.run(start)

    @property
    def contact(self):
        return self.run(lambda it: it.agent.contact)

    def register(self, name, size, *, seed=0, access="rw", shared=False):
        """Register `random_bytes(size, seed)`, and return a copy. `shared` uses `agent.empty`."""

        def register(it):
            if shared:
                tensor = it.agent.empty(name, size, np.uint8)
                tensor[:] = random_bytes(size, seed)
            else:
                tensor = random_bytes(size, seed)
                it.agent.register_tensor(name, tensor, access)
            it.tensors[name] = tensor

        self.run(register)
        return random_bytes(size, seed)

    def await_watch(self, client):
        """Wait until the agent has a watch. If it is killed before that, its lease must run out."""
        self.run(lambda it: it.agent.on_command("ping", lambda command: "pong"))
        assert client.submit("ping", to=self.alias).result(DEADLINE) == "pong"

    def contents(self, name):
        """Return a tensor's contents, fetched through the pipe and not through meshrdma."""
        return self.run(lambda it: it.tensors[name])


class Mesh(contextlib.ExitStack):
    """The agents of one test, which it stops at the end.

    If `transport` is given, an agent may use only that one, unless its own options say otherwise.
    While `url` is None, it starts direct agents.
    """

    def __init__(self, url, transport=None):
        super().__init__()
        self.url = url
        self.transport = transport
        self.scope = f"test-{secrets.token_hex(4)}"

    def agent(self, alias=None, **options):
        """Start an agent in this process."""
        agent = start_agent(self.url, alias, self._options("rxe0", options))
        self.callback(agent.shutdown, flush=False)  # Its targets may be dead by then.
        return agent

    def target(self, alias=None, *, prepare=None, **options):
        """Start an agent in a new process, where `prepare(it)` runs first."""
        target = Target()
        self.callback(target.kill)
        if prepare is not None:
            target.run(prepare)
        target.start(self.url, alias, self._options("rxe1", options))
        return target

    def _options(self, lab_device, options):
        defaults = {"scope": self.scope}
        if self.transport is not None:
            defaults["transports"] = [self.transport]
        if IN_LAB:
            defaults["device"] = lab_device  # the two ends of one cable
        return defaults | options


def has_rdma_devices():
    return os.path.isdir("/sys/class/infiniband") and bool(os.listdir("/sys/class/infiniband"))
