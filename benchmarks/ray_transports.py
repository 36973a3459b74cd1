"""Passes tensors between two Ray actors over meshrdma, Ray's object store, Gloo and NIXL.

Run it with `scripts/in-layer integrations python -m benchmarks.ray_transports`.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import psutil
import ray
import torch
from ray.experimental.collective import create_collective_group

import meshrdma.integrations.ray
from benchmarks.conditions.figure import Figure
from ctrlplane._terminal import print_table

_CONTENDERS = {"meshrdma": "meshrdma", "object store": None, "Gloo": "gloo", "NIXL": "nixl"}
# Each case has a number of tensors, and the float32 elements in each.
_CASES = {"4 KiB": (1, 2**10), "64 MiB": (1, 2**24), "1,000 x 1 KiB": (1000, 2**8)}
_TIMEOUT = 120


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    def pid(self) -> int:
        return os.getpid()

    def prepare(self, count: int, size: int) -> None:
        self.tensors = [torch.arange(size, dtype=torch.float32) + index for index in range(count)]

    def send(self) -> list[torch.Tensor]:
        return self.tensors

    def take(self, tensors: list[torch.Tensor]) -> bool:
        return bool(tensors[-1][-1] == self.tensors[-1][-1])

    def compare(self, tensors: list[torch.Tensor]) -> bool:
        return all(torch.equal(*pair) for pair in zip(tensors, self.tensors, strict=True))


class Pair:
    """Two actors that use one transport. They are stopped between turns, since NIXL polls."""

    def __init__(self, transport: str | None) -> None:
        self._actors = self._sender, self._receiver = Actor.remote(), Actor.remote()
        self._send = self._sender.send.options(tensor_transport=transport)
        if transport == "gloo":
            create_collective_group(list(self._actors), backend="gloo")
        pids = ray.get([it.pid.remote() for it in self._actors], timeout=_TIMEOUT)
        self._processes = [psutil.Process(pid) for pid in pids]

    def resume(self) -> None:
        for process in self._processes:
            process.resume()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self.resume()
        yield
        for process in self._processes:
            process.suspend()

    def prepare(self, count: int, size: int) -> None:
        with self._turn():
            ray.get([it.prepare.remote(count, size) for it in self._actors], timeout=_TIMEOUT)
            self._pass_to(self._receiver.compare)

    def times(self, seconds: float) -> list[float]:
        with self._turn():
            marks = [time.perf_counter()]
            while marks[-1] < marks[0] + seconds:
                self._pass_to(self._receiver.take)
                marks.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(marks)]

    def _pass_to(self, method: Any) -> None:
        if not ray.get(method.remote(self._send.remote()), timeout=_TIMEOUT):
            raise AssertionError("the wrong bytes arrived")


def measure(pairs: dict[str, Pair], rounds: int, seconds: float) -> Iterator[Figure]:
    for case, sizes in _CASES.items():
        times: dict[str, list[float]] = {name: [] for name in pairs}
        for pair in pairs.values():
            pair.prepare(*sizes)
        for _ in range(rounds):
            for name, pair in pairs.items():
                times[name] += pair.times(seconds)
        ours = statistics.median(times.pop("meshrdma"))
        for name, theirs in times.items():
            yield Figure(case, ours, "s", name, statistics.median(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.6, help="of each contender in a round")
    options = parser.parse_args()
    meshrdma.integrations.ray.register()
    ray.init("local", num_cpus=1, include_dashboard=False, logging_level="ERROR")
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        pairs = {name: Pair(transport) for name, transport in _CONTENDERS.items()}
        for pair in pairs.values():
            stack.callback(pair.resume)
        rows = [figure.cells() for figure in measure(pairs, options.rounds, options.seconds)]
    print_table(("CASE", "MESHRDMA", "AGAINST", "RATIO"), rows)


if __name__ == "__main__":
    main()
