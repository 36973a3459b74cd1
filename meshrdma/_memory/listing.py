"""Keeps the control plane's list of this agent's regions up to date, in the background.

Changes are sent in batches, so a name that comes and goes between two batches is never sent. A peer
that needs the list as it is now asks this agent to publish first (`_links/publication.py`).
"""

import time
from collections.abc import Callable

from ctrlplane._schema.models import Region
from meshrdma._base.event_loop import EventLoop
from meshrdma._control.presence import Presence

PUBLISH_DELAY = 0.05


class Listing:
    """The names that have changed since the last batch.

    `describe(name)` must return what the control plane should now list under a name, or None.
    """

    def __init__(
        self, presence: Presence, event_loop: EventLoop, describe: Callable[[str], Region | None]
    ) -> None:
        self._presence, self._event_loop, self._describe = presence, event_loop, describe
        self._changed: set[str] = set()
        self._due_at = 0.0

    def note(self, name: str) -> None:
        """Record that a name has changed. Any thread may call this, after making the change."""
        self._changed.add(name)
        if (now := time.monotonic()) >= self._due_at:
            self._event_loop.post(self._event_loop.loop.call_at, now + PUBLISH_DELAY, self.publish)
            self._due_at = now + PUBLISH_DELAY

    # Only the event loop's thread may call the rest.

    def publish(self) -> int:
        """Pass the changes to the publisher, and return a version for `await_published`."""
        names = [self._changed.pop() for _ in range(len(self._changed))]
        return self._presence.publish_regions({name: self._describe(name) for name in names})

    async def until_published(self) -> None:
        """Wait until the control plane has every change so far, unless it is down."""
        if not self._presence.is_published(version := self.publish()):
            await self._event_loop.offload(lambda: self._presence.await_published(version))
