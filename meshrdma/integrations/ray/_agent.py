"""Starts the one agent of a Ray process, with the cluster's token."""

import os
import secrets
import threading

import ray
from ray.experimental import internal_kv

import meshrdma
from meshrdma.integrations.ray._offers import Offers


class ProcessAgent:
    """Holds this process's agent, which starts on first use. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._node = ""
        self.offers: Offers | None = None

    def start(self) -> Offers:
        """Return what the agent offers, once it is running."""
        node = ray.get_runtime_context().get_node_id()
        with self._lock:
            # A driver can leave its cluster for another, which has another token.
            if self.offers is not None and node != self._node:
                self.offers.agent.shutdown(flush=False)
                self.offers = None
            if self.offers is None:
                address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
                agent = meshrdma.start_direct_agent(
                    host=os.environ.get("MESHRDMA_HOST") or address,
                    token=os.environ.get("MESHRDMA_TOKEN") or _token_of_cluster(),
                )
                self.offers, self._node = Offers(agent), node
            return self.offers


def _token_of_cluster() -> str:
    """Return the random token that the first process to ask has left in Ray's control store.

    Whoever can read that store can also run code in the actors, so the token gives them nothing.
    """
    key, namespace, candidate = b"token", b"meshrdma", secrets.token_hex(16)
    internal_kv._internal_kv_put(key, candidate, overwrite=False, namespace=namespace)
    token: bytes = internal_kv._internal_kv_get(key, namespace=namespace)
    return token.decode()
