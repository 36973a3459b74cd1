"""An agent here, a target in another process, and a model of what their memory should hold."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from meshrdma._testing import Hooks
from tests.conformance.seccomp import forbid_cross_process_copies
from tests.support.mesh import Mesh, random_bytes
from tests.support.needs import IS_THOROUGH
from tests.support.waiting import DEADLINE, IN_LAB, eventually

KIB, MIB = 2**10, 2**20
GUARD = 67  # It is odd, so that no region starts aligned.

_serials = itertools.count()


def examples(usual):
    """Return how many examples a random test draws, which is fewer in the slower settings."""
    is_repeat = any(map(os.environ.get, ["MESHRDMA_LAB", "MESHRDMA_TEST_CUDA", "ASAN_OPTIONS"]))
    return usual // 8 if is_repeat and not IS_THOROUGH else usual


class ModeMesh(Mesh):
    """A mesh whose agents all use one transport and, for shm, one way of copying.

    Their links stay on one host, so only a mode that says so encrypts them.
    """

    def __init__(self, url, mode):
        super().__init__(url, mode.partition("-")[0])
        self.mode = mode
        self.encrypts = mode.endswith("encrypted")

    def _options(self, lab_device, options):
        return super()._options(lab_device, {"encrypt": self.encrypts or None} | options)

    def agent(self, alias=None, **options):
        if self.mode != "local-ring":
            return super().agent(alias, **options)
        # The agent's threads inherit the filter from this one, and the test's thread stays free.
        with ThreadPoolExecutor(1, initializer=forbid_cross_process_copies) as thread:
            return thread.submit(super().agent, alias, **options).result()

    def target(self, alias=None, **options):
        if self.mode == "local-ring":
            options["prepare"] = lambda it: forbid_cross_process_copies()
        return super().target(alias, **options)

    def pair(self, *, qp_num=1, **options):
        pair = Pair(self, self.agent(**options), self.target(**options))
        pair.connect(qp_num=qp_num)
        return pair


class Pair:
    """An agent in this process, connected to a target in another process."""

    def __init__(self, mesh, agent, target):
        self.mesh, self.agent, self.target, self.peer = mesh, agent, target, target.alias

    def connect(self, **spec):
        self.connection = self.agent.connect_to(self.peer, **spec).wait(DEADLINE)
        assert self.connection.transport == self.mesh.transport
        assert self.connection.encryption == ("all" if self.mesh.encrypts else "none")
        if self.mesh.mode == "local-ring":
            assert "process_vm_readv does not work" in self.connection.note

    def link_id(self):
        return Hooks(self.agent).peers()[self.peer].link.id

    def renew(self):
        Hooks(self.agent).replace_link(self.peer)

    def regions(self, size, remote_size=None, access="rw"):
        return Regions(self, size, size if remote_size is None else remote_size, access)

    def check_usable(self):
        """Check that a write and a read work. They are large, so they use the lanes for bulk."""
        regions = self.regions(256 * KIB)
        regions.move("write", [(0, 0, 128 * KIB)])
        regions.move("read", [(128 * KIB, 128 * KIB, 128 * KIB)])
        regions.verify()

    def unregister_everything(self):
        _unregister_all(self.agent)
        self.target.run(lambda it: (_unregister_all(it.agent), it.tensors.clear()))


class Regions:
    """Random bytes between guards at each end, registered under one name.

    A piece is `(local_offset, remote_offset, length)`, and `op` is "read" or "write".
    """

    def __init__(self, pair, size, remote_size, access):
        self.pair, self.agent, self.peer = pair, pair.agent, pair.peer
        self.name = f"region-{next(_serials)}"
        self._memory = random_bytes(size + 2 * GUARD, next(_serials))
        self._model = self._memory.copy()
        self.bytes_here = self._memory[GUARD : GUARD + size]
        self.model_here = self._model[GUARD : GUARD + size]
        self.local = self.agent.register_tensor(self.name, self.bytes_here)
        self.register_remote(remote_size, access)
        self.remote = self.agent.get_handle(self.name, self.peer)

    def register_remote(self, size, access="rw"):
        """Give the name new memory at the target. `self.remote` stays as it is."""
        name, seed, target = self.name, next(_serials), self.pair.target
        if self.pair.mesh.mode == "local-mapped" and access == "rw":
            self.model_there = target.register(name, size, seed=seed, shared=True)
            self._remote_model = self.model_there
            return

        def register(it):
            it.tensors[name] = random_bytes(size + 2 * GUARD, seed)
            it.agent.register_tensor(name, it.tensors[name][GUARD : GUARD + size], access)

        target.run(register)
        self._remote_model = random_bytes(size + 2 * GUARD, seed)
        self.model_there = self._remote_model[GUARD : GUARD + size]

    def assignments(self, pieces):
        return [(self.local, self.remote, there, here, length) for here, there, length in pieces]

    def submit(self, op, pieces):
        return getattr(self.agent, op)(self.peer, self.assignments(pieces))

    def submit_many(self, op, here, there, lengths, **options):
        columns = {"local_offsets": here, "remote_offsets": there, "lengths": lengths}
        return getattr(self.agent, f"{op}_many")(self.local, self.remote, **columns, **options)

    def submit_endless(self, op, **options):
        """Copy the whole region over and over, for far longer than any test waits."""
        offsets = np.zeros(20_000 if IN_LAB else 200_000, np.int64)
        return self.submit_many(op, offsets, offsets, self.local.nbytes, **options)

    @contextlib.contextmanager
    def hammering(self, op):
        """Keep copying the whole region on a thread. Yields a future of the error that stops it."""
        stop = threading.Event()

        def hammer():
            while not stop.is_set():
                whole = [(0, 0, self.local.nbytes)]
                for transfer in [self.submit(op, whole) for _ in range(4)]:
                    transfer.wait(DEADLINE)

        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(hammer)
            try:
                self.await_whole_copy(op)
                yield outcome
            finally:
                stop.set()

    def await_whole_copy(self, op):
        self.expect(op, [(0, 0, self.local.nbytes)])
        eventually(
            lambda: (
                np.array_equal(self._memory, self._model)
                if op == "read"
                else np.array_equal(self.pair.target.contents(self.name), self._remote_model)
            ),
            "the arrival of the bytes",
        )

    def expect(self, op, pieces):
        for here, there, length in pieces:
            if op == "read":
                self.model_here[here : here + length] = self.model_there[there : there + length]
            else:
                self.model_there[there : there + length] = self.model_here[here : here + length]

    def move(self, op, pieces):
        self.submit(op, pieces).wait(DEADLINE)
        self.expect(op, pieces)

    def refill_here(self):
        self.bytes_here[:] = self.model_here[:] = random_bytes(self.local.nbytes, next(_serials))

    def refill_there(self, *, after=lambda it: None):
        """Make the target call `after(it)`, and overwrite its memory the moment that returns."""
        name, seed = self.name, next(_serials)

        def refill(it):
            fresh = random_bytes(len(it.tensors[name]), seed)
            after(it)
            it.tensors[name][:] = fresh

        self.pair.target.run(refill)
        self._remote_model[:] = random_bytes(len(self._remote_model), seed)

    def verify_here(self):
        assert_same(self._memory, self._model, "local memory")

    def verify(self):
        self.verify_here()
        assert_same(self.pair.target.contents(self.name), self._remote_model, "the target's memory")


def assert_same(actual, expected, what="memory"):
    __tracebackhide__ = True
    if not np.array_equal(actual, expected):
        wrong = np.flatnonzero(actual != expected)
        raise AssertionError(
            f"{what} has {len(wrong)} wrong bytes of {len(actual)}, guards included, "
            f"from {wrong[0]} to {wrong[-1]}"
        )


def _unregister_all(agent):
    for name in agent.list_mem_keys():
        agent.unregister_memory_region(name)
