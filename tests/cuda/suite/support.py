"""Helpers that the CUDA tests share."""

import numpy as np

from tests.cuda import driver
from tests.support.waiting import DEADLINE


def numbers(count, seed):
    return np.random.default_rng(seed).integers(1, 2**31, count, np.int32)


class Ends:
    """An agent here and a target in another process, with the same settings of the stand-in."""

    def __init__(self, mesh, **settings):
        driver.configure(**settings)
        self.agent = mesh.agent()
        self.target = mesh.target(prepare=lambda it: driver.configure(**settings))
        self.peer = self.target.alias

    def register_there(self, contents, name="there", *, device=0):
        """Register `contents` in the target's device memory, or its host memory if `device` is
        None."""

        def register(it):
            it.tensors[name] = contents if device is None else driver.Array(contents, device)
            it.agent.register_tensor(name, it.tensors[name])

        self.target.run(register)
        return self.agent.remote(self.peer, name)

    def contents(self, name="there"):
        return self.target.run(lambda it: contents_of(it.tensors[name]))

    def round_trip(self, count=100_000, *, here=0, there=0):
        """Reads and writes all but the first element. Returns the paths that were reported."""
        first, second = numbers(count, 1), numbers(count - 1, 2)
        remote = self.register_there(first, device=there)[1:]
        out, source = (
            each.copy() if here is None else driver.Array(each, here)
            for each in (np.zeros_like(second), second)
        )
        reading = remote.read(out)
        assert reading.wait(DEADLINE) is out
        assert np.array_equal(contents_of(out), first[1:])
        writing = remote.write(source)
        writing.wait(DEADLINE)
        assert np.array_equal(self.contents(), [first[0], *second])
        return {reading.path, writing.path}


def contents_of(tensor):
    return tensor if isinstance(tensor, np.ndarray) else driver.download(tensor)
