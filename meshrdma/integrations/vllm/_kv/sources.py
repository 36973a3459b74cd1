"""The prefill servers that a worker has met, and how it comes to know a new one."""

import collections
from collections.abc import Generator, Iterable, Mapping

import msgspec
import torch

from meshrdma import PeerAgent, Transfer
from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._kv.identity import Identity
from meshrdma.integrations.vllm._kv.messages import MANIFEST, STAMP, Manifest, Shard
from meshrdma.integrations.vllm._kv.options import Options
from meshrdma.integrations.vllm._kv.pairing import pair
from meshrdma.integrations.vllm._kv.route import Route
from meshrdma.integrations.vllm._kv.stamp import Stamp
from meshrdma.integrations.vllm._loaded import Fingerprint

_MOST_SOURCES = 512


class Source:
    """One prefill server. All the loads that wait for its route share the work of finding it."""

    def __init__(self, steps: Generator[Transfer, None, Route]) -> None:
        self._steps = steps
        self._awaited: Transfer | None = None
        self._outcome: Route | Exception | None = None

    def route(self) -> Route | None:
        """Return None until the route is known, or raise why it cannot be. It never waits."""
        if isinstance(outcome := self.advance(), Exception):
            raise outcome.with_traceback(None)
        return outcome

    def advance(self) -> Route | Exception | None:
        while self._outcome is None and (self._awaited is None or self._awaited.done()):
            try:
                self._awaited = next(self._steps)
            except StopIteration as end:
                self._outcome = end.value
            except Exception as error:  # noqa: BLE001 - Each load that asks gets it raised.
                self._outcome = error
        return self._outcome


class Sources:
    def __init__(
        self,
        agent: PeerAgent,
        own: Shard,
        regions: Mapping[str, torch.Tensor],
        identity: Identity,
        options: Options,
        weights: Fingerprint,
    ) -> None:
        self.weights = weights  # The worker keeps it up to date.
        self._agent, self._own, self._regions = agent, own, regions
        self._identity, self._options = identity, options
        self._by_contact = collections.OrderedDict[str, Source]()

    def get(self, contact: str) -> Source:
        """A new load never inherits a failure, even one that no earlier load stayed to see."""
        known = self._by_contact.get(contact)
        if known is None or isinstance(known.advance(), Exception):
            self._by_contact[contact] = Source(self._discover(contact))
            if len(self._by_contact) > _MOST_SOURCES:
                self._by_contact.popitem(last=False)
        self._by_contact.move_to_end(contact)
        return self._by_contact[contact]

    def check_weights(self, route: Route, stamps: Iterable[Stamp], epoch: int) -> None:
        for stamp in stamps if self._options.enforce_handshake_compat else ():
            self._identity.check_weights(self.weights, route.identity, stamp.weights)
            if stamp.since > epoch:
                raise Refused("the prefill server's weights have changed since it began the prompt")

    def forget(self, contact: str, source: Source) -> None:
        if self._by_contact.get(contact) is source:
            del self._by_contact[contact]

    def _discover(self, contact: str) -> Generator[Transfer, None, Route]:
        """Yield each transfer that must end before the next step."""
        agent = self._agent
        alias = agent.connect_to(contact).peer_alias
        yield (lookup := agent.remote_async(alias, MANIFEST, timeout=agent.timeout))
        yield (read := lookup.wait().read())
        try:
            manifest = msgspec.msgpack.decode(read.wait(), type=Manifest)
        except msgspec.DecodeError as error:
            raise Refused(f"the prefill server runs another meshrdma version: {error}") from error
        self._identity.check(manifest.identity)
        channels = pair(self._own, manifest.shards)
        needed = {(it.source, there.region) for it in channels for _, there in channels[it]}
        stamps, lookups = {(source, STAMP) for source, _ in needed}, {}
        for source, region in needed | stamps:
            alias = agent.connect_to(manifest.shards[source].contact).peer_alias
            lookups[source, region] = agent.remote_async(alias, region, timeout=agent.timeout)
        yield from lookups.values()
        found = {key: lookup.wait() for key, lookup in lookups.items()}
        remote_stamps = [found[it] for it in stamps]
        return Route(manifest.key, manifest.identity, remote_stamps, channels, self._regions, found)
