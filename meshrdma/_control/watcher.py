"""Follows the control plane's watch, a stream of other agents' records and of directives."""

import logging
import threading
from collections.abc import Callable, Collection

from ctrlplane._client.membership import Watch, WatchBatch
from ctrlplane._schema import errors as control
from ctrlplane._schema.limits import MAX_SPECS
from meshrdma._control.latest_runs import LatestRuns
from meshrdma._control.publisher import Publisher, retry_delays

_log = logging.getLogger("meshrdma")


class Watcher:
    """Keeps one watch open until the publisher stops.

    Its methods take a lock, so only the agent's own threads may call them.
    """

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._everyone = False
        self._follow: Collection[str] = ()
        self._latest_runs = LatestRuns()
        self._commands: dict[str, int] = {}

    def follow_everyone(self) -> None:
        """Watch every agent in the scope, and not only those that this agent should link to."""
        with self._lock:
            if not self._everyone:
                self.close_watch()
            self._everyone = True

    def follow(self, aliases: Collection[str]) -> None:
        """Watch these too, in place of the last call's. The watch begins again with a snapshot."""
        with self._lock:
            self._everyone |= len(aliases) > MAX_SPECS
            self._follow = () if self._everyone else aliases
            self.close_watch()

    def set_commands(self, commands: dict[str, int]) -> None:
        """Tell the control plane which commands this agent takes, and how many of each at once."""
        with self._lock:
            self._commands = commands
            self.close_watch()

    def close_watch(self) -> None:
        """End the current watch. The thread opens another, unless the publisher has stopped."""
        with self._lock:
            if self._watch is not None:
                self._tell_keeper(-1)
                self._watch.close()
                self._watch = None

    def run(self, on_views: Callable[[WatchBatch], object]) -> None:
        """Be the mesh-watcher thread."""
        publisher, delays = self._publisher, retry_delays()
        while True:
            with self._lock:
                if publisher.is_stopped:
                    return
                watch = self._watch = publisher.membership.watch(
                    everyone=self._everyone, commands=self._commands, follow=self._follow
                )
                rejoins = publisher.rejoins
            try:
                try:
                    for batch in watch:
                        if batch.snapshot:
                            self._note_open(watch)
                        on_views(self._latest_runs.hide_earlier(batch))
                        delays = retry_delays()
                finally:
                    self.close_watch()
            except control.Replaced as error:
                publisher.evict(error)
            except control.LeaseLost:
                publisher.await_rejoin(after=rejoins)
            except control.ControlPlaneError as error:
                _log.debug("the watch broke: %s", error)
                publisher.pause(next(delays))

    def _note_open(self, watch: Watch) -> None:
        with self._lock:
            if self._watch is watch:
                for socket in watch.descriptors():
                    self._tell_keeper(socket)

    def _tell_keeper(self, socket: int) -> None:
        assert self._publisher.keeper is not None
        self._publisher.keeper.set_watch(socket)
