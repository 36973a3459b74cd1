"""The first half of an update, in which every rank reads its share into host memory."""

import functools
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

import meshrdma
from meshrdma import weights
from meshrdma.integrations.vllm._weights import ranks
from meshrdma.integrations.vllm._weights.ranks import WeightsError
from meshrdma.integrations.vllm._weights.request import Request
from meshrdma.integrations.vllm._weights.share import Share

T = TypeVar("T")
# It yields whenever some rank is still waiting.
Steps: TypeAlias = Generator[None, None, T]


class Fetch:
    """The bytes move in the background. The steps between are taken by `advance`.

    All ranks must make the same calls, from the thread that runs the model.
    """

    def __init__(
        self,
        agent: meshrdma.PeerAgent,
        request: Request,
        share_of: Callable[[weights.Snapshot], Share],
    ) -> None:
        self.request = request
        self.number = request.version
        self.result: tuple[weights.Fetched, Share] | None = None
        self._agent, self._share_of = agent, share_of
        self._patience = 0.0
        self._steps = self._run()

    def advance(self, patience: float) -> bool:
        """Return whether every rank has its share, after waiting about `patience` seconds."""
        self._patience = patience
        next(self._steps, None)
        return self.result is not None

    def is_superseded(self) -> bool:
        """Return whether the version has since been published again, with other values."""
        if self.result is None:
            return False
        try:
            with weights.open(self._agent, self.request.name, self.number, timeout=0) as current:
                return current.digest() != self.result[0].digest()
        except meshrdma.MeshError as error:  # The copy is whole, and needs no holder.
            ranks.logger.info("Version %s cannot be found again: %s", self.number, error)
            return False

    def cancel(self) -> None:
        self._steps.close()

    def _run(self) -> Steps[None]:
        agent, name, timeout = self._agent, self.request.name, self.request.timeout
        if self.number is None:
            number = yield from self._in_background(lambda: newest(agent, self.request))
            self.number = ranks.together(lambda: number)[0]
        find = functools.partial(weights.open, agent, name, self.number, timeout=timeout)
        with (yield from self._in_background(find)) as snapshot:
            _check_same(snapshot.digest())
            share = self._share_of(snapshot)
            fetched = yield from self._await(lambda: self._start(share))
            _check_same(snapshot.digest(), fetched.digest())
        self.result = fetched, share

    def _start(self, share: Share) -> meshrdma.Transfer:
        rank, world_size = ranks.place()
        return weights.fetch(
            self._agent,
            self.request.name,
            like=share.parts,
            version=self.number,
            verify=self.request.verify,
            timeout=self.request.timeout,
            offer=self.request.offer,
            rank=rank,
            world_size=world_size,
        )

    def _in_background(self, work: Callable[[], T]) -> Steps[T]:
        future = Future[T]()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:  # noqa: BLE001 - The transfer raises it.
                future.set_exception(error)

        def start() -> meshrdma.Transfer:
            threading.Thread(target=run, name="mesh-vllm-weights", daemon=True).start()
            return self._agent.transfer_from(future)

        return self._await(start)

    def _await(self, start: Callable[[], meshrdma.Transfer]) -> Steps[Any]:
        """Return a transfer's result once every rank has its own. One failure ends them all."""
        started: list[meshrdma.Transfer] = []

        def has_succeeded() -> bool:
            meshrdma.wait(started, self._patience)
            if is_done := started[0].done():
                started[0].wait()
            return is_done

        try:
            ranks.together(lambda: started.append(start()))
            while not all(ranks.together(has_succeeded)):
                yield
            return started[0].wait()
        finally:
            # A fetch changes the agent's offer until it has ended.
            meshrdma.wait([it for it in started if it.cancel()])


def newest(agent: meshrdma.PeerAgent, request: Request) -> int:
    timeout = agent.timeout if request.timeout is None else request.timeout
    return weights.latest(agent, request.name, timeout=timeout)


def _check_same(*digests: str) -> None:
    if len({digest for each in ranks.together(lambda: digests) for digest in each}) > 1:
        raise WeightsError("the version was published again, with other values, during the fetch")
