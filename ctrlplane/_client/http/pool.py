"""Keep-alive connections to the replicas of a control plane, shared by any number of threads."""

import os
from collections import deque
from typing import TypeVar

from ctrlplane._client.http.connection import Connection, Request
from ctrlplane._client.http.endpoint import REPLICA_ERRORS, Endpoint, TooLargeForProxy
from ctrlplane._client.http.sockets import Sockets
from ctrlplane._schema.errors import ControlPlaneError, Unreachable

T = TypeVar("T")

_MAX_IDLE = 8

_Idle = tuple[Endpoint, Connection]


class Pool:
    """Sends requests to the current replica, and moves on to the next one when that fails."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.endpoints = endpoints
        self.endpoint = endpoints[0]  # the current replica
        self.url = ",".join(endpoint.url for endpoint in endpoints)
        self.sockets = Sockets()
        self._idle: deque[_Idle] = deque()  # It needs no lock, as pop and append are atomic.
        self._pid = os.getpid()

    def call(self, path: str, body: object, model: type[T], timeout: float) -> T:
        """Try each replica in turn until one answers. The request must be safe to repeat."""
        failures = []
        first = self.endpoints.index(self.endpoint)
        for endpoint in self.endpoints[first:] + self.endpoints[:first]:
            try:
                return self._call(endpoint, path, body, model, timeout)
            except Unreachable as error:
                if len(self.endpoints) == 1:
                    raise
                failures.append(str(error))
        raise Unreachable(f"no replica answers: {'. '.join(failures)}")

    def call_once(self, path: str, body: object, model: type[T], timeout: float) -> T:
        """Send a request that is not safe to repeat to the current replica only."""
        return self._call(self.endpoint, path, body, model, timeout)

    def move_on(self, failed: Endpoint) -> None:
        """Switch to the next replica, unless another thread has already left `failed`."""
        if self.endpoint is failed:
            self.endpoint = self.endpoints[(self.endpoints.index(failed) + 1) % len(self.endpoints)]

    def _call(
        self, endpoint: Endpoint, path: str, body: object, model: type[T], timeout: float
    ) -> T:
        whole = endpoint.request(path, body, timeout)
        while True:
            try:
                for request in endpoint.split(whole):
                    content = self._exchange(endpoint, request)
                return endpoint.decode(content, model)
            except TooLargeForProxy:
                if not endpoint.lower_limit(request):
                    raise

    def _exchange(self, endpoint: Endpoint, request: Request) -> bytes:
        connection = self._acquire(endpoint)
        is_read_whole = False
        try:
            with connection.send(request) as response:
                endpoint.check(response)
                content = response.read()
            is_read_whole = True
        except REPLICA_ERRORS as error:
            self.check_open()
            self.move_on(endpoint)
            endpoint.raise_explained(error)
        finally:
            self._release(endpoint, connection, is_read_whole)
        return content

    def check_open(self) -> None:
        if self.sockets.interrupted:
            raise ControlPlaneError(f"the client of {self.url} is closed; make a new one")

    def close(self) -> None:
        self._notice_fork()
        self.sockets.interrupt()
        self._close_idle()

    def _acquire(self, endpoint: Endpoint) -> Connection:
        self._notice_fork()
        self.check_open()
        while (idle := self._pop_idle()) is not None:
            if idle[0] is endpoint and idle[1].is_reusable():
                return idle[1]
            idle[1].close()
        return endpoint.connection(self.sockets)

    def _release(self, endpoint: Endpoint, connection: Connection, is_idle: bool) -> None:
        if is_idle and len(self._idle) < _MAX_IDLE:
            self._idle.append((endpoint, connection))
        else:
            connection.close()
        if self.sockets.interrupted:
            self._close_idle()

    def _pop_idle(self) -> _Idle | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _close_idle(self) -> None:
        while (idle := self._pop_idle()) is not None:
            idle[1].close()

    def _notice_fork(self) -> None:
        # A forked child that used its parent's connections would read its parent's responses.
        if self._pid != os.getpid():
            self.sockets.after_fork()
            self._close_idle()
            self._pid = os.getpid()
