"""Under seeded faults, a reader's model is always exactly one version that was published."""

import contextlib
import os
import random
import threading
import time

import numpy as np
import pytest

from meshrdma import MeshError, weights
from tests.support.needs import IS_THOROUGH
from tests.support.waiting import DEADLINE, eventually

RANKS, READERS, ELEMENTS = 3, 3, 300_000
STEPS = int(os.environ.get("MESHRDMA_WEIGHTS_STEPS", 60 if IS_THOROUGH else 30))
KEYS = [f"{kind}{rank}" for rank in range(RANKS) for kind in ("trained", "frozen")]


def tensor_of(key, stamp):
    """A stamp names one version of one attempt of one run."""
    return np.arange(ELEMENTS) + (KEYS.index(key) << 20) + (stamp << 32) * key.startswith("trained")


def publish(it, rank, number, stamp):
    state = {key: tensor_of(key, stamp) for key in KEYS[2 * rank : 2 * rank + 2]}
    options = {"rank": rank, "world_size": RANKS, "metadata": {f"stamp{rank}": stamp}}
    weights.publish(it.agent, "model", state, version=number, **options).wait(DEADLINE)


def start_pulling(it, seed):
    rng, model = random.Random(seed), {key: tensor_of(key, 0) for key in KEYS}
    it.seen, it.wrong, it.failures = [(0, 0)], [], 0

    def pull():
        options = {"offer": rng.random() < 0.8, "timeout": 0.2}
        if rng.random() < 0.5:
            return weights.pull(it.agent, "model", into=model, **options)
        fetching = weights.fetch(it.agent, "model", like=model, **options)
        if rng.random() < 0.2:
            time.sleep(rng.random() / 100)
            fetching.cancel()
        return fetching.wait().apply(model)

    def loop():
        while True:
            try:
                pulled = pull()
                it.seen.append((pulled.version, pulled.metadata["stamp0"]))
            except MeshError:
                it.failures += 1
            stamp = it.seen[-1][1]
            if not all(np.array_equal(model[key], tensor_of(key, stamp)) for key in KEYS):
                it.wrong.append((stamp, {key: int(model[key][0] >> 32) for key in KEYS}))
            with contextlib.suppress(TimeoutError):
                weights.latest(it.agent, "model", newer_than=it.seen[-1][0], timeout=0.1)

    it.thread = threading.Thread(target=loop, daemon=True)
    it.thread.start()


class Fleet:
    def __init__(self, mesh, seed):
        self.mesh, self.rng = mesh, random.Random(seed)
        self.ranks = [self.start() for _ in range(RANKS)]
        self.readers = [self.start_reader() for _ in range(READERS)]
        self.number, self.published, self.seen = 0, {(0, 0)}, set()

    def start(self):
        return self.mesh.target(timeout=2, transports=[*["local"] * self.rng.randrange(2), "tcp"])

    def start_reader(self):
        (reader := self.start()).run(start_pulling, self.rng.random())
        return reader

    def publish(self, before=lambda rank: None):
        """The ranks take their turns in any order, with no barrier."""
        self.number += 1
        self.published.add(stamp := (self.number, len(self.published)))
        for rank in self.rng.sample(range(RANKS), RANKS):
            before(rank)
            self.ranks[rank].run(publish, rank, *stamp)
            time.sleep(self.rng.random() / 30)
        return stamp

    def unpublish(self, rank):
        self.ranks[rank].run(lambda it: weights.unpublish(it.agent, "model"))

    def roll_back(self):
        self.number = max(self.number - self.rng.randint(1, 2), 0)
        self.publish(self.unpublish)

    def restart_run(self):
        """Each rank of the old run stays until its successor is about to publish."""

        def restart(rank):
            self.ranks[rank].kill()
            self.ranks[rank] = self.start()

        self.number = max(self.number - self.rng.randint(1, 2), 0)
        self.publish(restart)

    def restart_rank(self):
        rank = self.rng.randrange(RANKS)
        self.ranks[rank].kill()
        eventually(lambda: self.ranks[rank].alias not in self.observer.list_agents())
        self.ranks[rank] = self.start()
        self.roll_back()

    def kill_reader(self):
        self.check(reader := self.readers.pop(self.rng.randrange(READERS)))
        reader.kill()
        self.readers.append(self.start_reader())

    def freeze_reader(self):
        (reader := self.rng.choice(self.readers)).freeze()
        self.publish()
        self.publish()
        reader.thaw()

    def check(self, reader):
        seen, wrong, is_alive = reader.run(
            lambda it: (set(it.seen), it.wrong, it.thread.is_alive())
        )
        assert (wrong, is_alive) == ([], True)
        assert seen <= self.published
        self.seen |= seen


@pytest.mark.timeout(120 + 3 * STEPS)
@pytest.mark.parametrize("seed", [int(os.environ.get("MESHRDMA_WEIGHTS_SEED", 1))])
def test_a_model_is_always_exactly_one_published_version(mesh, seed):
    fleet = Fleet(mesh, seed)
    fleet.observer = mesh.agent()
    faults = [fleet.roll_back, fleet.restart_run, fleet.restart_rank]
    faults += [fleet.kill_reader, fleet.freeze_reader, *[fleet.publish] * 4]
    fleet.publish()
    for _ in range(STEPS):
        fleet.rng.choice(faults)()
    last = fleet.publish()
    for reader in fleet.readers:
        eventually(lambda it=reader: it.run(lambda it: it.seen[-1]) == last, "the last version")
        fleet.check(reader)
    assert len(fleet.seen) > len(fleet.published) / 4
