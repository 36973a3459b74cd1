"""Ends the KV cache's registration while vLLM sleeps.

Sleep frees the cache's physical memory, and waking maps other memory at the same addresses. A NIC
would keep the old pages allocated, and go on reading them. vLLM tells a connector of neither
event, so the methods of its worker are wrapped.
"""

import functools
import weakref
from collections.abc import Collection
from typing import Any

from meshrdma.integrations.vllm._kv.worker import Worker

_workers = weakref.WeakSet[Worker]()


def follow_sleep(worker: Worker, vllm_worker_class: type) -> None:
    _workers.add(worker)
    _wrap(vllm_worker_class)


def stop_following(worker: Worker) -> None:
    """The process may go on to run another engine, and to sleep and wake that."""
    _workers.discard(worker)


@functools.cache
def _wrap(cls: Any) -> None:
    plain_sleep, plain_discard, plain_wake_up = cls.sleep, cls.discard, cls.wake_up

    @functools.wraps(plain_sleep)
    def sleep(self: object, level: int = 1) -> Any:
        for worker in _workers:
            worker.prepare_for_sleep()
        return plain_sleep(self, level)

    @functools.wraps(plain_discard)
    def discard(self: object, tags: Collection[str]) -> Any:
        for worker in _workers if "kv_cache" in tags else ():
            worker.unregister()
        return plain_discard(self, tags)

    @functools.wraps(plain_wake_up)
    def wake_up(self: object, tags: Collection[str] | None = None) -> Any:
        result = plain_wake_up(self, tags)
        for worker in _workers if tags is None or "kv_cache" in tags else ():
            worker.register()
        return result

    cls.sleep, cls.discard, cls.wake_up = sleep, discard, wake_up
