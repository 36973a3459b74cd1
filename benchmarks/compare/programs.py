"""Runs other programs: servers, perftest, and workers under other Python interpreters.

`children.Child` cannot start these, since it forks this interpreter. Each program logs
to a file, is waited for with a deadline, and never outlives the run.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from meshrdma._cli.children import DEADLINE
from meshrdma._cli.errors import CommandFailed

from .paths import LOGS, ROOT

T = TypeVar("T")


@dataclass(frozen=True)
class Program:
    """A program that `spawn` has started."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def cpu_seconds(self) -> float:
        """Its user and system time. /proc would give these only in steps of 10 ms."""
        clock = ctypes.c_int()
        if code := ctypes.CDLL(None).clock_getcpuclockid(self.process.pid, ctypes.byref(clock)):
            raise OSError(code, os.strerror(code))
        return time.clock_gettime(clock.value)

    def error(self, what: str) -> CommandFailed:
        return CommandFailed(f"{self.name} {what}. The end of {self.log}:\n{self.output()[-3000:]}")

    def wait_until(self, condition: Callable[[], T | None], what: str) -> T:
        """Poll until `condition` gives something true, and return that."""
        deadline = time.monotonic() + DEADLINE
        while not (result := condition()):
            if self.process.poll() is not None:
                raise self.error(f"exited with {self.process.returncode} and did not {what}")
            if time.monotonic() > deadline:
                raise self.error(f"did not {what} within {DEADLINE:g} s")
            time.sleep(0.02)
        return result

    def wait_listening(self, port: int) -> None:
        """Look for the socket without connecting, because perftest serves only its first caller."""

        def listening() -> bool:
            sockets = psutil.net_connections("tcp")
            return any(s.status == psutil.CONN_LISTEN and s.laddr[1:] == (port,) for s in sockets)

        self.wait_until(listening, f"listen on port {port}")

    def wait_success(self) -> None:
        try:
            status = self.process.wait(DEADLINE)
        except subprocess.TimeoutExpired as error:
            raise self.error(f"did not exit within {DEADLINE:g} s") from error
        if status != 0:
            raise self.error(f"exited with {status}")


@contextlib.contextmanager
def spawn(
    name: str,
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
) -> Iterator[Program]:
    """Start `command`, and kill it on leaving if it is still running."""
    LOGS.mkdir(parents=True, exist_ok=True)
    log = LOGS / f"{name}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=pass_fds,
        )
    try:
        yield Program(name, process, log)
    finally:
        process.kill()
        process.wait(DEADLINE)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
