"""Keeps the control plane told about this agent, and this agent told about its peers.

Nothing here is on the data path. While the control plane is down, changes pile up; when it is
back, even empty, the agent joins again with everything that it has.
"""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec

from ctrlplane import Client
from ctrlplane._client.membership import Membership, Watch, WatchBatch
from ctrlplane._schema import errors as control
from ctrlplane._schema.limits import MAX_SPECS
from ctrlplane._schema.models import (
    AgentRecord,
    Changes,
    ConnectionSpec,
    Region,
    Report,
    ServedVersion,
    Task,
)
from meshrdma._base import fork_safety
from meshrdma._base.threads import Wakeups, own_work
from meshrdma._errors import AliasInUse, AuthError, ControlPlaneError, MeshError

T = TypeVar("T")

_log = logging.getLogger("meshrdma")

_LEAVE_TIMEOUT = 1.0
_PUBLISH_TIMEOUT = 2.0  # the most that a frozen control plane delays a registration,
_TIMEOUT_PER_REGION = 1e-4  # plus this for each region
_SPEC_SPACING = 0.02
_REPORT_DELAY = 0.1  # so that a burst of changes shares a heartbeat
SETTLING_DELAY = 0.4  # likewise for links, whose making a heartbeat would only slow
_FIRST_RETRY = 0.05
_LAST_RETRY = 1.0
_QUIESCED_WAIT = 5.0  # at start-up, for a control plane that may be starting too


@contextlib.contextmanager
def as_mesh_errors() -> Iterator[None]:
    """Raise the control plane client's errors as this package's."""
    try:
        yield
    except control.Unauthorized as error:
        raise AuthError(str(error)) from None
    except (control.AliasTaken, control.Replaced) as error:
        raise AliasInUse(str(error)) from None
    except control.ControlPlaneError as error:
        raise ControlPlaneError(str(error)) from None


class Presence:
    """One thread does all the sending, and another follows the watch. A program's threads may call
    `await_published` and `lookup`; the rest take a lock, and so are for the agent's own."""

    def __init__(self, client: Client, timeout: float) -> None:
        self.client = client
        self.trouble: str | None = None  # why the control plane is not up to date
        client._request_timeout = min(timeout, client._request_timeout)
        self._membership = Membership(client, timeout=client._request_timeout)
        self._changed = threading.Condition()
        self._published = Wakeups()
        self._regions: dict[str, Region] = {}
        self._specs: dict[str, ConnectionSpec] = {}
        self._served_versions: dict[str, ServedVersion] = {}
        self._unsent = Changes({}, {}, {})
        self._version = self._sent_version = 0
        self.rejoins = 0
        self._must_join = self._stopped = self._everyone = False
        self._commands: dict[str, int] = {}
        self._heartbeat_at = 0.0
        self._failures = 0  # in a row
        self._watch: Watch | None = None
        self._threads: list[threading.Thread] = []
        fork_safety.shield_all(self._membership.descriptors)

    def join(self, record: AgentRecord, *, replace: bool, deadline: float) -> str:
        """Claim the alias, waiting for a control plane that is not up yet. Returns the alias."""
        delays, warn_at = _retry_delays(), time.monotonic() + _QUIESCED_WAIT
        with as_mesh_errors():
            while True:
                try:
                    joined = self._membership.join(record, Changes(), replace=replace)
                    break
                except control.Unreachable as error:
                    if (now := time.monotonic()) >= deadline:
                        raise
                    if now >= warn_at:
                        _log.warning("trying for %.0f s more: %s", deadline - now, error)
                        warn_at = deadline
                time.sleep(min(next(delays), deadline - now))
        self._record = msgspec.structs.replace(record, alias=joined.alias)
        self._lease = joined.lease
        return joined.alias

    @property
    def record(self) -> AgentRecord:
        return self._record

    def start(
        self,
        on_views: Callable[[WatchBatch], object],
        on_evicted: Callable[[MeshError], object],
        make_report: Callable[[], Report],
    ) -> None:
        """The callbacks run on this object's threads, and must not block."""
        self._on_views, self._on_evicted, self._make_report = on_views, on_evicted, make_report
        self._heartbeat_at = time.monotonic() + min(self._lease / 3, SETTLING_DELAY)
        for target, name in ((self._keep, "mesh-presence"), (self._follow, "mesh-watch")):
            self._threads.append(
                threading.Thread(target=own_work()(target), name=name, daemon=True)
            )
            self._threads[-1].start()

    def publish_regions(self, regions: Mapping[str, Region | None]) -> int:
        """Returns a version to hand to `await_published`."""
        with self._changed:
            _apply(self._regions, regions)
            self._unsent.regions.update(regions)
            return self._bump()

    def publish_served_versions(self, served_versions: Mapping[str, ServedVersion | None]) -> int:
        with self._changed:
            _apply(self._served_versions, served_versions)
            self._unsent.served_versions.update(served_versions)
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
            self._record = msgspec.structs.replace(self._record, **fields)
            self._must_join = True
            self._bump()

    def report_soon(self, delay: float = _REPORT_DELAY) -> None:
        with self._changed:
            if (soon := time.monotonic() + delay) < self._heartbeat_at:
                self._heartbeat_at = soon
                self._changed.notify_all()

    def await_published(self, version: int, regions: int) -> None:
        """Return once others can see that version, or at once if the control plane is down."""
        if not self._published.wait_for(
            lambda: self._sent_version >= version or self.trouble or self._stopped,
            _PUBLISH_TIMEOUT + regions * _TIMEOUT_PER_REGION,
        ):
            self.trouble = f"the control plane at {self.client.url} is not answering"

    def lookup(self, alias: str) -> AgentRecord | None:
        with as_mesh_errors():
            return self._membership.lookup(alias)

    def follow_everyone(self) -> None:
        with self._changed:
            if not self._everyone and self._watch is not None:
                self._watch.close()
            self._everyone = True

    def offer_commands(self, commands: dict[str, int]) -> None:
        with self._changed:
            self._commands = commands
            if self._watch is not None:
                self._watch.close()

    def finish(self, task: Task, result: object, error: str | None) -> None:
        """Report a command's end, for as long as it takes or until this agent leaves."""
        for delay in _retry_delays():
            try:
                self._membership.finish(task, result, error)
                return
            except control.ControlPlaneError as failure:
                _log.debug("the end of job %r is not reported yet: %s", task.id, failure)
            self._pause(delay)
            if self._stopped:
                return

    def leave(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self._published.wake()
        try:
            self._membership.leave(_LEAVE_TIMEOUT, self._make_report())
        except control.ControlPlaneError as error:
            _log.info("could not say goodbye, so the lease will run out instead: %s", error)
        if self._watch is not None:
            self._watch.close()
        self.client.close()
        for thread in self._threads:
            thread.join(_LEAVE_TIMEOUT)  # only a name lookup can hold one up

    def _bump(self) -> int:
        self._version += 1
        self._changed.notify_all()
        return self._version

    def _keep(self) -> None:
        delays = _retry_delays()
        specs_at = 0.0
        while True:
            with self._changed:
                while not (self._stopped or self._must_join or self._version > self._sent_version):
                    if (left := self._heartbeat_at - time.monotonic()) <= 0:
                        break
                    self._changed.wait(left)
                # Nobody blocks on a wish, so all but the first of a run of them share a request.
                self._changed.wait_for(
                    lambda: self._stopped or self._unsent.regions or self._unsent.served_versions,
                    specs_at - time.monotonic(),
                )
                if self._stopped:
                    return
                has_specs = bool(self._unsent.specs)
            try:
                self._send_changes()
                if has_specs:
                    specs_at = time.monotonic() + _SPEC_SPACING
                self._beat_if_due()
                delays, self._failures = _retry_delays(), 0
            except (control.AliasTaken, control.Replaced) as error:
                self._evict(error)
            except control.LeaseLost:
                with self._changed:
                    self._must_join = True
            except control.ControlPlaneError as error:
                self._report(error)
                self._pause(next(delays))

    def _beat_if_due(self) -> None:
        with self._changed:
            if time.monotonic() < self._heartbeat_at:
                return
            self._heartbeat_at = time.monotonic() + self._lease / 3
        self._membership.heartbeat(self._make_report())

    def _send_changes(self) -> None:
        with self._changed:
            version, joins, record = self._version, self._must_join, self._record
            changes = self._unsent
            if joins:
                changes = Changes({**self._regions}, {**self._specs}, {**self._served_versions})
            self._unsent, self._must_join = Changes({}, {}, {}), False
        if joins:
            self._lease = self._membership.join(record, changes).lease
            self.report_soon()
        elif changes.regions or changes.specs or changes.served_versions:
            self._membership.update(changes)
        with self._changed:
            if joins and self.trouble:
                _log.info("the control plane at %s is back", self.client.url)
            self.rejoins += joins
            self._sent_version, self.trouble = version, None
            self._changed.notify_all()
        self._published.wake()

    def _report(self, error: Exception) -> None:
        with self._changed:
            # What the failed request achieved is unknown, and a join replaces it all.
            self._must_join = True
            self._failures += 1
            if self._failures < self._membership.replicas:
                _log.info("moving to another replica: %s", error)
                return
            if not self.trouble and not self._stopped:
                _log.warning("connected peers carry on, but: %s", error)
            self.trouble = str(error)
        self._published.wake()

    def _pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped, seconds)

    def _evict(self, error: Exception) -> None:
        with self._changed:
            if self._stopped:
                return
            self._stopped = True
            self._changed.notify_all()
        self._published.wake()
        alias = self._record.alias
        self._on_evicted(AliasInUse(f"another agent has taken over the alias {alias!r}: {error}"))

    def _follow(self) -> None:
        delays = _retry_delays()
        while True:
            with self._changed:
                if self._stopped:
                    return
                watch = self._watch = self._membership.watch(
                    everyone=self._everyone, commands=self._commands
                )
                joins = self.rejoins
            try:
                for batch in watch:
                    self._on_views(batch)
                    delays = _retry_delays()
            except control.Replaced as error:
                self._evict(error)
            except control.LeaseLost:
                self._await_join(after=joins)
            except control.ControlPlaneError as error:
                _log.debug("the watch broke: %s", error)
                self._pause(next(delays))

    def _await_join(self, after: int) -> None:
        with self._changed:
            self._must_join |= self.rejoins == after
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._stopped or self.rejoins > after)


def _apply(table: dict[str, T], changes: Mapping[str, T | None]) -> None:
    for key, value in changes.items():
        if value is None:
            table.pop(key, None)
        else:
            table[key] = value


def _retry_delays() -> Iterator[float]:
    """Growing, and jittered so that a fleet does not return all at once."""
    delay = _FIRST_RETRY
    while True:
        yield delay * random.SystemRandom().uniform(0.5, 1.0)
        delay = min(delay * 2, _LAST_RETRY)
