"""Tells the control plane about this agent: its record, what it serves, and its heartbeats.

Nothing here is on the data path. While the control plane is down, changes pile up. When it is back,
even with an empty store, the agent joins again with everything that it has.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec

from ctrlplane import Client
from ctrlplane._client.membership import Membership
from ctrlplane._schema import errors as control
from ctrlplane._schema.limits import MAX_ANNOUNCEMENTS, MAX_SPECS
from ctrlplane._schema.models import (
    AgentRecord,
    Changes,
    ConnectionSpec,
    Region,
    Report,
)
from meshrdma._base import fork_safety
from meshrdma._base.threads import Wakeups, keep_running, own_work, start_thread
from meshrdma._control.errors import as_mesh_errors, explain
from meshrdma._control.keeper import OVERDUE
from meshrdma._core import Keeper
from meshrdma._errors import AliasInUse, MeshError

T = TypeVar("T")

_log = logging.getLogger("meshrdma")

# A frozen control plane delays a caller by at most this, plus a little for each region.
_PUBLISH_TIMEOUT = 2.0
_TIMEOUT_PER_REGION = 1e-4
_SPEC_SPACING = 0.02
_REPORT_DELAY = 0.1  # This lets a burst of changes share one heartbeat.
LINK_REPORT_DELAY = 0.4  # It is longer for links, since a heartbeat would slow their set-up.
_FIRST_RETRY = 0.05
_LAST_RETRY = 1.0
_WARN_AFTER = 5.0  # At start-up the control plane may be starting too, so the warning waits.


class Publisher:
    """Holds the published state, and runs the mesh-publisher thread that sends changes to it.

    The program's threads may call `is_published` and `await_published`. The other methods take a
    lock, so only the agent's own threads may call them.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        self.client = client
        self.trouble: str | None = None  # why the control plane is not up to date
        client._request_timeout = min(timeout, client._request_timeout)
        self.membership = Membership(client, timeout=client._request_timeout)
        self._changed = threading.Condition()
        self._published = Wakeups()
        self._regions: dict[str, Region] = {}
        self._specs: dict[str, ConnectionSpec] = {}
        self._announcements: dict[str, object] = {}
        self._unsent = Changes({}, {}, {})
        self._version = self._sent_version = 0  # counts of the changes made and sent
        self._regions_unconfirmed = 0  # changes of regions in the versions that are not sent yet
        self.rejoins = 0  # joins after the first
        self._must_join = self.is_stopped = False
        self._heartbeat_at = 0.0
        self._failures = 0  # failed requests in a row
        self.keeper: Keeper | None = None  # It is there before the threads start.
        fork_safety.shield_all(self.membership.descriptors)

    def join(self, record: AgentRecord, *, replace: bool, deadline: float) -> str:
        """Claim the alias, waiting for a control plane that is not up yet. Returns the alias."""
        delays, warn_at = retry_delays(), time.monotonic() + _WARN_AFTER
        with as_mesh_errors():
            while True:
                try:
                    joined = self.membership.join(record, Changes(), replace=replace)
                    break
                except control.Unreachable as error:
                    if (now := time.monotonic()) >= deadline:
                        raise
                    if now >= warn_at:
                        _log.warning("trying for %.0f s more: %s", deadline - now, error)
                        warn_at = deadline
                time.sleep(min(next(delays), deadline - now))
        self.record = msgspec.structs.replace(record, alias=joined.alias)
        self.lease = joined.lease
        return joined.alias

    def start_publishing(
        self, on_evicted: Callable[[MeshError], object], make_report: Callable[[], Report]
    ) -> threading.Thread:
        self._on_evicted, self._make_report = on_evicted, make_report
        self._heartbeat_at = time.monotonic() + min(self.lease / 3, LINK_REPORT_DELAY)
        return start_thread("mesh-publisher", own_work()(keep_running), self._run)

    def publish_regions(self, regions: Mapping[str, Region | None]) -> int:
        """Queue changes, where None removes a name. Returns a version for `await_published`."""
        with self._changed:
            changes = {name: it for name, it in regions.items() if it != self._regions.get(name)}
            _apply(self._regions, changes)
            self._unsent.regions.update(changes)
            self._regions_unconfirmed += len(changes)
            return self._bump() if changes else self._version

    def publish_announcement(self, topic: str, value: object) -> int:
        with self._changed:
            is_new = value is not None and topic not in self._announcements
            if is_new and len(self._announcements) >= MAX_ANNOUNCEMENTS:
                raise MeshError(f"an agent can announce under {MAX_ANNOUNCEMENTS} topics; end some")
            _apply(self._announcements, {topic: value})
            self._unsent.announcements[topic] = value
            return self._bump()

    def publish_spec(self, alias: str, spec: ConnectionSpec | None) -> None:
        with self._changed:
            if spec and alias not in self._specs and len(self._specs) >= MAX_SPECS:
                raise MeshError(f"an agent can declare {MAX_SPECS} connections; disconnect some")
            _apply(self._specs, {alias: spec})
            self._unsent.specs[alias] = spec
            self._bump()

    def publish_record(self, **fields: object) -> None:
        with self._changed:
            self.record = msgspec.structs.replace(self.record, **fields)
            self._must_join = True
            self._bump()

    def report_soon(self, delay: float = _REPORT_DELAY) -> None:
        """Bring the next heartbeat forward, so that it is sent within `delay` seconds."""
        with self._changed:
            if (soon := time.monotonic() + delay) < self._heartbeat_at:
                self._heartbeat_at = soon
                self._changed.notify_all()

    def is_published(self, version: int) -> bool:
        """Return whether others can see that version, or it is pointless to wait for that."""
        return self._sent_version >= version or self.trouble is not None or self.is_stopped

    def await_published(self, version: int) -> None:
        timeout = _PUBLISH_TIMEOUT + self._regions_unconfirmed * _TIMEOUT_PER_REGION
        if not self._published.wait_for(lambda: self.is_published(version), timeout):
            self.trouble = f"the control plane at {self.client.url} is not answering"

    def await_rejoin(self, after: int) -> None:
        """Ask for a new join, unless `rejoins` has passed `after`, and wait until it has."""
        with self._changed:
            self._must_join |= self.rejoins == after
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_stopped or self.rejoins > after)

    def pause(self, seconds: float) -> None:
        """Sleep before a retry, but no longer than until `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_stopped, seconds)

    def stop(self) -> bool:
        """Make the thread end, and return whether this is the first such call."""
        with self._changed:
            was_stopped, self.is_stopped = self.is_stopped, True
            self._changed.notify_all()
        self._published.wake()
        if self.keeper is not None:
            self.keeper.stop()
        return not was_stopped

    def evict(self, error: Exception) -> None:
        """Stop, because another agent has taken the alias."""
        if self.stop():
            message = f"another agent has taken over the alias {self.record.alias!r}: {error}"
            self._on_evicted(AliasInUse(message))

    def _bump(self) -> int:
        self._version += 1
        self._changed.notify_all()
        return self._version

    def _run(self) -> None:
        delays = retry_delays()
        specs_at = 0.0
        while True:
            with self._changed:
                while not (
                    self.is_stopped or self._must_join or self._version > self._sent_version
                ):
                    if (left := self._heartbeat_at - time.monotonic()) <= 0:
                        break
                    self._changed.wait(left)
                # Nobody waits for a spec to be published, so after the first of a burst the rest
                # are delayed briefly and share one request.
                self._changed.wait_for(
                    lambda: self.is_stopped or self._unsent.regions or self._unsent.announcements,
                    specs_at - time.monotonic(),
                )
                if self.is_stopped:
                    return
                has_specs = bool(self._unsent.specs)
            try:
                self._send_changes()
                if has_specs:
                    specs_at = time.monotonic() + _SPEC_SPACING
                self._heartbeat_if_due()
                delays, self._failures = retry_delays(), 0
            except (control.AliasTaken, control.Replaced) as error:
                self.evict(error)
            except control.LeaseLost:
                with self._changed:
                    self._must_join = True
            except control.ControlPlaneError as error:
                self._note_failure(error)
                self.pause(next(delays))
            except Exception:
                with self._changed:
                    self._must_join = True  # The changes that were being sent may be lost.
                raise

    def _heartbeat_if_due(self) -> None:
        with self._changed:
            if (now := time.monotonic()) < self._heartbeat_at:
                return
            self._heartbeat_at = now + self.lease / 3
        self.membership.heartbeat(self._make_report())
        assert self.keeper is not None
        self.keeper.expect_heartbeat(now + self.lease * OVERDUE)

    def _send_changes(self) -> None:
        with self._changed:
            version, joins, record = self._version, self._must_join, self.record
            changes = self._unsent
            if joins:
                changes = Changes({**self._regions}, {**self._specs}, {**self._announcements})
            self._unsent, self._must_join = Changes({}, {}, {}), False
        if joins:
            self.lease = self.membership.join(record, changes).lease
            self.report_soon()
        elif changes.regions or changes.specs or changes.announcements:
            self.membership.update(changes)
        with self._changed:
            if joins and self.trouble:
                _log.info("the control plane at %s is back", self.client.url)
            self.rejoins += joins
            self._sent_version, self.trouble = version, None
            self._regions_unconfirmed = len(self._unsent.regions)
            self._changed.notify_all()
        self._published.wake()

    def _note_failure(self, error: Exception) -> None:
        with self._changed:
            # What the failed request achieved is unknown, so join again, which replaces everything.
            self._must_join = True
            self._failures += 1
            if self._failures < self.membership.replicas:
                _log.info("moving to another replica: %s", error)
                return
            if not self.trouble and not self.is_stopped:
                _log.warning("connected peers carry on, but: %s", explain(error))
            self.trouble = explain(error)
        self._published.wake()


def _apply(table: dict[str, T], changes: Mapping[str, T | None]) -> None:
    for key, value in changes.items():
        if value is None:
            table.pop(key, None)
        else:
            table[key] = value


def retry_delays() -> Iterator[float]:
    """Yield growing delays, with jitter so that a fleet does not retry all at once."""
    delay = _FIRST_RETRY
    while True:
        yield delay * random.SystemRandom().uniform(0.5, 1.0)
        delay = min(delay * 2, _LAST_RETRY)
