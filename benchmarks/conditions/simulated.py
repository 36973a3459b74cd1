"""Simulates thousands of agents for the control plane. Each keeps a watch and sends heartbeats."""

import asyncio
import contextlib
import gc
import random
import resource
import secrets
import threading
import time
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from ctrlplane._schema import models
from ctrlplane._schema.pair_keys import run_of
from ctrlplane._schema.protocol import DEFAULT_SCOPE, Beat, Caller, JoinRequest, WatchRequest

T = TypeVar("T")

_GUEST = "guest"
_NIC = models.Nic("mlx5_0", "rdma", "AVAILABLE", [models.Port(1, "RoCE", "ACTIVE", 4096)])


class _Socket:
    """A minimal HTTP client. A full one would cost more than the server that it measures."""

    def __init__(self, streams: tuple[asyncio.StreamReader, asyncio.StreamWriter]) -> None:
        self.reader, self.writer = streams

    async def send(self, path: str, body: object) -> bytes:
        content = msgspec.json.encode(body)
        request = f"POST {path} HTTP/1.1\r\nHost: h\r\nContent-Length: {len(content)}\r\n\r\n"
        self.writer.write(request.encode() + content)
        head = await self.reader.readuntil(b"\r\n\r\n")
        if b" 200 " not in head[:15]:
            raise ConnectionError(f"{path}: {head[:40]!r}")
        return head

    async def call(self, path: str, body: object) -> bytes:
        head = await self.send(path, body)
        return await self.reader.readexactly(int(head.partition(b"Length: ")[2].split()[0]))


class SimulatedAgents:
    """The simulated agents, which all run on one event loop in a background thread."""

    def __init__(self, url: str, loop: asyncio.AbstractEventLoop) -> None:
        self._port, self._loop = urlsplit(url).port, loop
        self._tasks: list[asyncio.Task[None]] = []
        self._size = self._unnotified = 0
        self._all_notified = asyncio.Event()

    def grow(self, count: int) -> None:
        async def grow() -> None:
            for _ in range(count):
                labels = {"role": "decode", "tenth": str(self._size % 10)}
                await self._start(f"agent-{self._size}", labels)
                self._size += 1

        self._run(grow())

    def faults(self) -> list[str]:
        return [repr(task.exception()) for task in self._tasks if task.done()]

    def time_join(self, watchers: int) -> float:
        """Join one more agent, and return the seconds until that many watches have reported it."""

        async def until_notified(socket: _Socket, path: str, body: object) -> float:
            self._unnotified, start = watchers, time.perf_counter()
            self._all_notified.clear()
            await socket.call(path, body)
            await asyncio.wait_for(self._all_notified.wait(), 30)
            return time.perf_counter() - start

        async def join_and_leave() -> float:
            socket, request = await self._connect(), _join_request(_GUEST, {"role": _GUEST})
            seconds = await until_notified(socket, "/v1/join", request)
            await until_notified(socket, "/v1/leave", Beat(request.caller))
            socket.writer.close()
            return seconds

        return self._run(join_and_leave())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self) -> _Socket:
        return _Socket(await asyncio.open_connection("127.0.0.1", self._port))

    async def _start(self, alias: str, labels: dict[str, str]) -> None:
        calls, watch, request = (
            await self._connect(),
            await self._connect(),
            _join_request(alias, labels),
        )
        joined = msgspec.json.decode(await calls.call("/v1/join", request), type=models.Joined)
        await watch.send("/v1/watch", WatchRequest(request.caller, commands={"work": 1}))
        self._tasks.append(
            asyncio.create_task(self._send_heartbeats(calls, request.caller, joined.lease / 3))
        )
        self._tasks.append(asyncio.create_task(self._follow(watch)))

    async def _send_heartbeats(self, socket: _Socket, caller: Caller, period: float) -> None:
        links = {f"agent-{index}": models.LinkReport("rdma") for index in range(2)}
        await asyncio.sleep(random.uniform(0, period))
        for serial in range(1, 10_000):
            counters = {"rdma": models.Counters(serial, 0, serial << 20, 0, {}, 0.1, [serial] * 14)}
            report = models.Report(
                serial, "running", {"step": serial}, models.Load(), counters, links
            )
            await socket.call("/v1/heartbeat", Beat(caller, report))
            await asyncio.sleep(period)

    async def _follow(self, socket: _Socket) -> None:
        while (chunk := await socket.reader.read(2**16)) and b'"failure"' not in chunk:
            if b'"alias":"guest"' in chunk:
                self._unnotified -= 1
                if not self._unnotified:
                    self._all_notified.set()
        raise ConnectionError(f"the watch ended: {chunk!r}")


@contextlib.contextmanager
def simulated_agents(url: str) -> Iterator[SimulatedAgents]:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    gc.disable()  # Collection pauses would bunch the heartbeats, which separate processes never do.
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield SimulatedAgents(url, loop)
    loop.call_soon_threadsafe(loop.stop)


def simulated_record(alias: str, labels: dict[str, str]) -> models.AgentRecord:
    """Its secret serves as the owner secret too."""
    secret = secrets.token_hex(32)
    host, contact = models.Host("127.0.0.1", alias), models.Contact("127.0.0.1", 0, secret)
    return models.AgentRecord(alias, run_of(secret), labels, host, [_NIC] * 8, ["rdma"], contact)


def _join_request(alias: str, labels: dict[str, str]) -> JoinRequest:
    record = simulated_record(alias, labels)
    return JoinRequest(Caller(DEFAULT_SCOPE, alias, record.run, record.contact.secret), record)
