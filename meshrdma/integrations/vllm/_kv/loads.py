"""One request's load into one worker of a decoder."""

import time

from meshrdma import LeaseExpired, PeerAgent, StaleRegion, Transfer
from meshrdma.integrations.vllm._kv.errors import Refused
from meshrdma.integrations.vllm._kv.messages import LoadOrder
from meshrdma.integrations.vllm._kv.sources import Sources
from meshrdma.integrations.vllm._kv.stamp import STAMP_BYTES, Stamp


class Load:
    """It never ends while a read could still touch the request's blocks, which vLLM then reuses."""

    def __init__(self, agent: PeerAgent, sources: Sources, order: LoadOrder) -> None:
        self.began = time.perf_counter()
        self.transfer: Transfer | None = None
        self.error: Exception | None = None
        self.is_cancelled = False
        self._agent, self._sources, self._order = agent, sources, order
        self._contact = order.hand_off.contact
        self._source = sources.get(self._contact)
        self._may_retry = True

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.transfer is not None:
            self.transfer.cancel()

    def poll(self) -> bool:
        """Advance without waiting, and return whether it has ended."""
        if self.transfer is None and not self.is_cancelled:
            self._start()
        if self.transfer is None:
            return self.is_cancelled
        if not self.transfer.done():
            return False
        self.error = self.error or self.transfer.exception() or self._other_weights(self.transfer)
        if self.error is None or self.is_cancelled:
            return True
        if not isinstance(self.error, LeaseExpired | Refused):
            self._sources.forget(self._contact, self._source)
        # A server registers its cache anew when it wakes from sleep.
        if isinstance(self.error, StaleRegion) and self._may_retry:
            self.transfer, self.error, self._may_retry = None, None, False
            self._source = self._sources.get(self._contact)
            return self.poll()
        return True

    def block_bytes(self, transfer: Transfer) -> int:
        return (transfer.nbytes or 0) - len(self._route.stamps) * STAMP_BYTES

    def _other_weights(self, transfer: Transfer) -> Refused | None:
        try:
            stamps = map(Stamp.decode, transfer.wait()[-len(self._route.stamps) :])
            self._sources.check_weights(self._route, stamps, self._order.hand_off.epoch)
        except Refused as refusal:
            return refusal
        return None

    def _start(self) -> None:
        # Whatever goes wrong with one request must fail that request and not the engine. The
        # worker logs the error and reports it.
        started = []
        try:
            if (route := self._source.route()) is None:
                return
            for read in list(route.reads(self._order)):
                started.append(
                    read.remote.read_blocks(
                        read.local,
                        remote_blocks=read.remote_blocks,
                        local_blocks=read.local_blocks,
                        dim=0,
                        lease=read.lease,
                    )
                )
            started.extend(it.read() for it in route.stamps)
            self._route = route
        except Exception as error:  # noqa: BLE001
            self.error = error
        self.transfer = self._agent.join(started)
        if self.error is not None:
            self.transfer.cancel()
