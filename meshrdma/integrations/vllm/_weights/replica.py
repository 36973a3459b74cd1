"""One rank's agent, the version that its model has, and the version that it is fetching."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import meshrdma
from meshrdma import weights
from meshrdma.integrations.vllm._loaded import Loaded
from meshrdma.integrations.vllm._weights import ranks, share
from meshrdma.integrations.vllm._weights.fetch import Fetch, newest
from meshrdma.integrations.vllm._weights.ranks import WeightsError, logger
from meshrdma.integrations.vllm._weights.request import Request
from meshrdma.integrations.vllm._weights.share import Share

_PATIENCE = 0.05  # The ranks hear of each other's failures this often.


class Replica:
    """All ranks must make the same calls, from the thread that runs the model."""

    def __init__(self, model: Any) -> None:
        self.status: dict[str, Any] = {"name": None, "version": None, "sources": {}}
        self.is_asleep = False  # The model's memory is unmapped. The engine core knows that.
        self._model = model
        self._agent: meshrdma.PeerAgent | None = None
        self._share: Share | None = None
        self._offered: tuple[str, weights.Fetched] | None = None  # The model has these weights.
        self._fetch: Fetch | None = None
        self._ticket = 0  # It numbers the fetches.
        self._failure: str | None = None  # This is why the last fetch has failed.

    @classmethod
    def of(cls, model: Any) -> "Replica":
        """The loader and the engine find the same replica on their model."""
        if not hasattr(model, "meshrdma_replica"):
            model.meshrdma_replica = cls(model)
        replica: Replica = model.meshrdma_replica
        return replica

    def connect(self) -> meshrdma.PeerAgent:
        def start() -> None:
            if self._agent is None:
                self._agent = meshrdma.start_peer_agent(labels={"role": "vllm"})

        ranks.together(start)
        assert self._agent is not None
        return self._agent

    def close(self) -> None:
        """One rank may call this alone. A later fetch starts another agent."""
        if self._fetch is not None:
            self._fetch.cancel()
        if self._agent is not None:
            self._agent.shutdown()
        self._agent = self._fetch = self._offered = None
        self._ticket += 1

    def begin(self, request: Request, *, is_reload: bool = True) -> int:
        """Start a fetch in place of any other, and return the ticket for `poll`."""
        agent = self.connect()
        self._abandon()
        share_of = functools.partial(self._share_of, is_reload=is_reload)
        self._fetch, self._failure = Fetch(agent, request, share_of), None
        self._ticket += 1
        return self._ticket

    def poll(self, ticket: int, patience: float = 0) -> bool:
        """Return whether every rank has its share, or raise why one never will."""
        if ticket != self._ticket:
            raise WeightsError("a later request has replaced this fetch")
        if self._failure is not None:
            raise WeightsError(self._failure)
        try:
            return self._fetch is None or self._fetch.advance(patience)
        except Exception as error:
            self._failure = str(error)
            self._abandon()
            raise

    def fetch(self, request: Request, *, is_reload: bool = True) -> None:
        """Wait for a version. A fetch of it that is under way or done is not repeated."""
        if not self._is_fetching(request):
            self.begin(request, is_reload=is_reload)
        while not self.poll(self._ticket, _PATIENCE):
            pass

    @contextlib.contextmanager
    def applying(self) -> Iterator[tuple[weights.Fetched, Share]]:
        """Give the result of `fetch` to a block that writes it into the model."""
        assert self._fetch is not None
        assert self._fetch.result is not None
        request, (fetched, its_share) = self._fetch.request, self._fetch.result
        self._fetch = None
        yield fetched, its_share
        earlier, self._offered = self._offered, (request.name, fetched) if request.offer else None
        name = f"version {fetched.version} of {request.name!r}, {fetched.digest()}"
        Loaded.note_version(self._model, name)
        self.status = {"name": request.name, "version": fetched.version, "sources": fetched.sources}
        logger.info(
            "Loaded version %(version)s of %(name)r, with bytes from %(sources)s", self.status
        )
        if earlier is not None and earlier[0] != request.name and self._agent is not None:
            try:
                weights.unpublish(self._agent, earlier[0])
            except meshrdma.MeshError:  # The update has succeeded, and every rank must say so.
                logger.exception("This rank goes on offering %r.", earlier[0])

    def _is_fetching(self, request: Request) -> bool:
        if (fetch := self._fetch) is None or fetch.request.name != request.name:
            return False
        if (request.offer, request.verify) != (fetch.request.offer, fetch.request.verify):
            return False
        agent, number = self.connect(), request.version
        if number is None:
            number = ranks.together(lambda: newest(agent, request))[0]
        return number == fetch.number and not any(ranks.together(fetch.is_superseded))

    def _abandon(self) -> None:
        """Drop the fetch, and go back to offering what the model has."""
        if (fetch := self._fetch) is None:
            return
        self._fetch = None

        def restore() -> None:
            assert self._agent is not None
            fetch.cancel()
            if self._offered is not None:
                self._offered[1].offer()
            if self._offered is None or self._offered[0] != fetch.request.name:
                weights.unpublish(self._agent, fetch.request.name)

        ranks.together(restore)

    def _share_of(self, snapshot: weights.Snapshot, *, is_reload: bool) -> Share:
        def find() -> share.Boxes:
            if self._share is None or self._share.layout != share.layout_of(snapshot):
                if self.is_asleep:  # Loaders read real tensors, such as the map of experts.
                    raise WeightsError(
                        "the weights are asleep, and this is the first version with its keys, "
                        "shapes and dtypes; call /wake_up?tags=weights first"
                    )
                self._share = Share(self._model, snapshot)
            return self._share.boxes()

        by_rank = ranks.together(find)
        found = self._share
        assert found is not None
        problems = [found.gaps(), found.broken_ties(snapshot), share.surpluses(snapshot, by_rank)]
        problems += [found.obstacles_to_reloading()] if is_reload else []
        ranks.together(lambda: share.refuse(snapshot, *problems))
        return found
