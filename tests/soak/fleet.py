"""Starts, calls and kills the agents' processes for the driver."""

import collections
import threading

from tests.soak import payload
from tests.soak.member import Member, alias_of
from tests.soak.payload import Violation
from tests.support.process import Process
from tests.support.waiting import DEADLINE, eventually

LONG_LIVED = 2  # This many nodes are never restarted, so that a leak can add up.

# multiprocessing polls every child whenever it starts one, and is not thread-safe about it.
_children = threading.Lock()


class Node:
    """An alias, and the process that has it now."""

    def __init__(self, url, burst_path, index, size, transports):
        self.index = index
        self.size = size
        self.alias = alias_of(index)
        self.process = None
        self.past_counts = collections.Counter()
        # These are the peers that its final writes must have reached, each with the write's token.
        self.final_writes = []
        self._url_and_path = url, burst_path
        self._transports = transports[-1:] if index % 4 == 1 else transports

    @property
    def is_long_lived(self):
        return self.index < LONG_LIVED

    def next_region(self, rng):
        """Return a key, and whether to use `agent.empty`. Long-lived nodes keep to one kind."""
        shared = self.index == 0 if self.is_long_lived else rng.random() < 0.5
        return rng.randrange(1, payload.KEYS), shared

    def start(self, rng):
        with _children:
            self.process = Process()
        seed = rng.getrandbits(32)
        arguments = (
            *self._url_and_path,
            self.index,
            self.size,
            self._transports,
            seed,
            *self.next_region(rng),
        )
        self._run(lambda it: setattr(it, "member", Member(*arguments)))

    def kill(self):
        with _children:
            if self.process is not None:
                self.process.kill()

    def let_exit(self):
        def exit_code():
            with _children:
                return self.process.exit_code

        self.process.let_exit()
        eventually(lambda: exit_code() is not None, f"the exit of {self.alias}")
        if code := exit_code():
            raise Violation(f"{self.alias} exited with {code}")

    def call(self, method, *args):
        return self._run(lambda it: getattr(it.member, method)(*args))

    def _run(self, function):
        try:
            return self.process.run(function, timeout=2 * DEADLINE)
        except (EOFError, ConnectionError):
            self.kill()
            raise Violation(f"{self.alias} crashed: exit code {self.process.exit_code}") from None
        except Exception as error:
            error.add_note(f"in {self.alias}")
            raise
